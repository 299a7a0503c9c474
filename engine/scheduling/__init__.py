"""Continuous batching: sequences, the scheduler, KV cache blocks and the prefix cache."""
