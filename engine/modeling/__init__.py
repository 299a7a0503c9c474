"""Loading a checkpoint, and running it over a paged KV cache."""
