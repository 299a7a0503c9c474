# Varied but coherent, and slow to repeat itself: for stories and brainstorming.
temperature: 0.9
top_p: 0.95
repetition_penalty: 1.1
