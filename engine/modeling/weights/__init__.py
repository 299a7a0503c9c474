"""A checkpoint's tensors: read lazily, found by name, and merged with an adapter."""
