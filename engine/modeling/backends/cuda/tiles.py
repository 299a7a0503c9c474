"""The kernels' tiles. Those of a linear may follow the batch, since they leave the order of its
sums alone. Those of attention set that order, so they follow from the model and the chip alone."""

from typing import Any, NamedTuple

import torch

LEAST_TILE = 16  # what the matrix instructions take
ROW_TILE = 1024  # of the kernels that work on each number alone
NARROW_OUTPUTS = 4096  # a layer with no more has too few tiles to fill a GPU, unless they are small


class Chip(NamedTuple):
    is_hopper: bool  # whose products leave their operands out of the registers
    shared_bytes: int  # that one program may take

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.major == 9, properties.shared_memory_per_block_optin)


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


# For 16-bit operands: each kind of layer's tiles, by the fewest tokens that take them.
LINEAR_TILES = {
    "narrow": {1: (16, 64, 128, 4, 6), 32: (64, 64, 128, 4, 6), 512: (128, 128, 64, 8, 3)},
    "wide": {1: (16, 64, 128, 4, 6), 32: (64, 64, 128, 4, 6), 256: (128, 128, 64, 8, 3)},
    "gated": {1: (16, 64, 128, 4, 3), 32: (64, 64, 128, 4, 3), 128: (128, 128, 64, 8, 4)},
}


def padded(size: int, least: int = 1) -> int:
    """Triton's tiles are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def linear_tile(
    tokens: int, outputs: int, is_gated: bool, dtype: torch.dtype, chip: Chip
) -> LinearTile:
    if dtype == torch.float32:
        return LinearTile(16, 32, 64, 4, 2) if tokens <= 64 else LinearTile(64, 64, 16, 8, 3)
    table = LINEAR_TILES["gated" if is_gated else "narrow" if outputs <= NARROW_OUTPUTS else "wide"]
    tile = LinearTile(*table[max(least for least in table if least <= tokens)])
    if not chip.is_hopper:
        most = 64 if is_gated else 128
        tile = LinearTile(min(tile.tokens, 128), min(tile.outputs, most), 64, *tile[3:])
        tile = tile._replace(warps=8 if tile.tokens == 128 else 4)
    stage_bytes = dtype.itemsize * tile.inputs * (tile.tokens + tile.outputs * (1 + is_gated))
    return tile._replace(stages=min(tile.stages, chip.shared_bytes // stage_bytes))


def attention_tile(group: int, width: int, dtype: torch.dtype, chip: Chip) -> AttentionTile:
    """`group` query heads share a key head, whose keys or values are `width` wide."""
    if width > 256:
        tile = AttentionTile(16, 16, 8, 1)
    elif dtype == torch.float32:
        tile = AttentionTile(32 if width <= 128 else 16, 16, 8, 2)
    elif width > 128:
        tile = AttentionTile(32, 32, 8, 3)
    else:
        tile = AttentionTile(64 if chip.is_hopper else 32, 64, 4, 3)
    return tile._replace(queries=padded(group, tile.queries))
