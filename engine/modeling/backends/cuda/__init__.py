"""The `cuda` backend: the graph as Triton kernels, replayed as CUDA graphs.

A CPU build of torch has no Triton, so only first_use.py is imported before a check has passed.
"""
