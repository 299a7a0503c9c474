"""A tensor of a checkpoint, read from safetensors a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
# quantized.py turns those beyond FLOATS into weights.
_ENCODINGS = FLOATS | {"U8": torch.uint8, "F8_E4M3": FLOAT8[0], "F8_E5M2": FLOAT8[1]}
_CHUNK_NUMBERS = 4 << 20


class Quantized(NamedTuple):
    """A matrix as GGUF stores it. `rows` reads the blocks of some rows, as [rows, bytes]."""

    type: str  # as ggml names it, such as Q4_K
    rows: Callable[[slice], Tensor]
    # Where columns are stored in another order: which 32 of the weight's each stored 32 are.
    column_order: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Weight:
    """`rows` reads some of its rows, in `encoding`. `quantized` has the same values."""

    shape: tuple[int, ...]
    encoding: torch.dtype
    rows: Callable[[slice], Tensor]
    quantized: Quantized | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.__getitem__)

    def read(self) -> Tensor:
        return self.rows(slice(None))

    def slices(self) -> Iterator[slice]:
        """As many rows at a time as take little memory."""
        count = max(1, _CHUNK_NUMBERS // math.prod(self.shape[1:]))
        return (slice(start, start + count) for start in range(0, self.shape[0], count))

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        return ((part, self.rows(part)) for part in self.slices())

    def viewed(self, shape: tuple[int, ...], view: Callable[[Tensor], Tensor]) -> "Weight":
        return Weight(shape, self.encoding, lambda part: view(self.read()).reshape(shape)[part])

    def narrowed(self, dtype: torch.dtype) -> "Weight":
        encoding = narrowed(self.encoding, dtype)
        return Weight(
            self.shape, encoding, lambda part: self.rows(part).to(encoding), self.quantized
        )

    def equals(self, other: "Weight") -> bool:
        return self is other or (
            self.shape == other.shape
            and all(torch.equal(rows, other.rows(part)) for part, rows in self.chunks())
        )


def from_blocks(kind: str, shape: tuple[int, ...], blocks: Callable[[slice], Tensor]) -> Weight:
    def rows(part: slice) -> Tensor:
        import gguf  # here, since most runs never need it

        with np.errstate(all="ignore"):  # the sampler reports what comes of a scale that is NaN
            values = gguf.dequantize(blocks(part).numpy(), gguf.GGMLQuantizationType[kind])
        return torch.from_numpy(values)

    return Weight(shape, torch.float32, rows, Quantized(kind, blocks))


def narrowed(stored: torch.dtype | None, dtype: torch.dtype) -> torch.dtype:
    """A weight stays as it is stored, unless that is wider than `dtype`."""
    if stored and stored in FLOATS.values() and stored.itemsize <= dtype.itemsize:
        return stored
    return dtype


def stored_in(path: Path) -> dict[str, Weight]:
    """Only the file's header is read."""

    def rows(key: str, encoding: torch.dtype, part: slice) -> Tensor:
        """A view of the file. The pages that are read stay resident until it is dropped."""
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return (tensor[part] if tensor.dim() else tensor).to(encoding)

    weights = {}
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118, it is not a dict
            header = file.get_slice(key)
            encoding = _ENCODINGS.get(header.get_dtype(), torch.float32)
            weights[key] = Weight(tuple(header.get_shape()), encoding, partial(rows, key, encoding))
    return weights
