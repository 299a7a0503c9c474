# Stays close to the likeliest text: for questions, summaries and code.
temperature: 0.3
top_p: 0.9
