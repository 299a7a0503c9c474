# A fixed number of candidates at every step: for a hard limit on rare tokens.
temperature: 0.8
top_k: 50
