"""GGUF, the file format of llama.cpp: one file has a model's config, tokenizer and weights."""
