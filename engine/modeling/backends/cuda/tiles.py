"""The kernels' tiles. Those of a linear may follow the batch, since they leave the order of its
sums alone. Those of attention set that order, so they follow from the model alone."""

from typing import Any, NamedTuple

import torch

LEAST_TILE = 16  # what the matrix instructions take


class Chip(NamedTuple):
    processors: int
    shared_bytes: int  # that one program may take

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)


class LinearTile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def padded(size: int, least: int = 1) -> int:
    """Triton's tiles are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def linear_tile(
    tokens: int, outputs: int, is_gated: bool, dtype: torch.dtype, chip: Chip
) -> LinearTile:
    if dtype == torch.float32:
        return LinearTile(16 if tokens <= 32 else 32, 64, 16, 4, 3)
    if tokens <= 64:
        return LinearTile(max(tokens, LEAST_TILE), 64, 128, 4, 4)
    if tokens <= 256:
        return LinearTile(128, 64, 64, 8 if is_gated else 4, 4)
    return LinearTile(128, 128, 64, 8, 4)


def attention_tile(group: int, width: int, dtype: torch.dtype, chip: Chip) -> AttentionTile:
    """`group` query heads share a key head, whose keys or values are `width` wide."""
    if dtype == torch.float32:  # it has no matrix instructions, and so needs more registers
        return AttentionTile(padded(group, LEAST_TILE), LEAST_TILE, 4 if width <= 64 else 8, 2)
    if width > 128:
        return AttentionTile(padded(group, LEAST_TILE), 32, 8, 2)
    return AttentionTile(padded(group, 64), 64, 4, 3)
