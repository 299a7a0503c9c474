"""The common families, defined on the CPU kernels. Transformers only describes them."""
