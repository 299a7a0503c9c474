"""The model definitions: each turns a config into a graph."""
