"""Sets of tokens, as the sampler takes them."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.sampling.packing import as_tensor


def as_bitmask(masks: Sequence[int], vocab_size: int, device: torch.device) -> Tensor:
    words = array("i")
    width = vocab_size // 32 + 1  # with room for a sign
    for mask in masks:
        words.frombytes(mask.to_bytes(4 * width, "little", signed=True))
    return as_tensor(words, torch.int32, device).view(-1, width)


def masked(logits: Tensor, bitmask: Tensor | None) -> Tensor:
    """The logits, with -inf for each token that is not allowed."""
    if bitmask is None:
        return logits
    bits = bitmask[:, :, None] >> torch.arange(32, dtype=torch.int32) & 1
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
