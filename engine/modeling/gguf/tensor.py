"""A tensor of a GGUF file, read a few rows at a time."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.weights.weight import FLOATS, Weight, from_blocks


class TensorType(NamedTuple):
    name: str
    block_size: int
    block_bytes: int


# By ggml's number. Any other type holds no weights, or needs scales from outside its blocks.
TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
}


class StoredTensor(NamedTuple):
    path: Path
    offset: int  # from the start of the file
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of ggml's

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_size * self.type.block_bytes

    def part(self, first_row: int, shape: tuple[int, ...]) -> "StoredTensor":
        """The tensor of this shape that starts after so many of its own rows."""
        before = self._replace(shape=(first_row, *shape[1:]))
        return self._replace(offset=self.offset + before.bytes, shape=shape)

    def as_weight(self) -> Weight:
        if encoding := FLOATS.get(self.type.name):
            return Weight(self.shape, encoding, self._floats)
        return from_blocks(self.type.name, self.shape, self._blocks)

    def _blocks(self, part: slice) -> Tensor:
        """A copy, since the pages of a mapped file would count as the process's memory."""
        rows, row_bytes = range(self.shape[0])[part], self.bytes // self.shape[0]
        assert rows.step == 1
        blocks = torch.empty(len(rows), row_bytes, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + rows.start * row_bytes)
            if file.readinto(blocks.numpy().data) != blocks.numel():
                raise InputError(f"{self.path.name} was cut short after its header was read")
        return blocks

    def _floats(self, part: slice) -> Tensor:
        return self._blocks(part).view(FLOATS[self.type.name]).view(-1, *self.shape[1:])


def type_name(number: int) -> str:
    import gguf

    return {int(each): str(each.name) for each in gguf.GGMLQuantizationType}.get(
        number, str(number)
    )
