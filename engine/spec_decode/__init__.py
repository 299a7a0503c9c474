"""Speculative decoding: a draft proposes tokens, and the target's own draws verify them."""
