"""The kernels' tiles. Those of a linear may follow the batch, since they leave the order of its
sums alone. Those of attention set that order, so they follow from the model alone."""

from typing import Any, NamedTuple

import torch

LEAST_TILE = 16  # what the matrix instructions take


class Chip(NamedTuple):
    major: int  # of its compute capability
    processors: int
    shared_bytes: int  # that one program may take

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(
            properties.major,
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
        )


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
        return LinearTile(16, 32, 64, 4, 2) if tokens <= 64 else LinearTile(64, 64, 32, 8, 2)
    if tokens <= 64:
        tile = LinearTile(16 if tokens <= 16 else 64, 64, 128, 4, 3 if is_gated else 6)
    elif tokens <= 256:
        tile = LinearTile(128, 64, 64, 4, 3 if is_gated else 4)
    else:
        tile = LinearTile(
            128, 64 if is_gated and chip.major != 9 else 128, 64, 8, 4 if is_gated else 3
        )
    stage_bytes = dtype.itemsize * tile.inputs * (tile.tokens + tile.outputs * (1 + is_gated))
    return tile._replace(stages=min(tile.stages, chip.shared_bytes // stage_bytes))


def attention_tile(group: int, width: int, dtype: torch.dtype, chip: Chip) -> AttentionTile:
    """`group` query heads share a key head, whose keys or values are `width` wide."""
    if dtype == torch.float32:
        tile = AttentionTile(32, 32, 8, 2) if width <= 128 else AttentionTile(16, 16, 8, 2)
    elif width > 128:
        tile = AttentionTile(32, 32, 8, 3)
    else:  # only Hopper's products leave their operands out of the registers
        tile = AttentionTile(64 if width <= 64 or chip.major == 9 else 32, 64, 4, 3)
    return tile._replace(queries=padded(group, tile.queries))
