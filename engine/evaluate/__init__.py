"""The means to see that results did not move: perplexity, comparison, and the lm-eval backend."""
