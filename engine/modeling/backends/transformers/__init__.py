"""The `transformers` backend: the fall-back for a model with no definition."""
