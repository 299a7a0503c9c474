# The model's own distribution with nothing cut: for research, evaluation and training data.
temperature: 1.0
top_k: 0
top_p: 1.0
min_p: 0
