# Cuts in proportion to the best token: for staying coherent at a high temperature.
temperature: 1.2
min_p: 0.1
