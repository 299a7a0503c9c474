# Few candidates where the model is sure, more where it is not: for general use.
temperature: 0.8
top_p: 0.95
