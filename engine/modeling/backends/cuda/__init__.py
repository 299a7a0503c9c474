"""Paged attention in Triton, which the other backends use on a GPU."""
