"""The engine on a GPU, beside Transformers and vLLM."""
