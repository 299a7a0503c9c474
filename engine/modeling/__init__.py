"""Loading Hugging Face models, and running them over a paged cache."""
