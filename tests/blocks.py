"""Matrices of ggml's types with random bytes. The `gguf` package says what those mean."""

import gguf
import numpy as np
import torch

from engine.modeling.weights.weight import Quantized, Weight

# Where a block has its float16 numbers.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
_HALVES |= {"Q2_K": (80, 82), "Q3_K": (108,), "MXFP4": ()}


def size_of(kind):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


def random_blocks(kind, rows, columns, fill=None):
    """[rows, blocks, bytes], with finite scales. `fill` is the value of every other byte."""
    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    shape = rows, columns // size
    blocks = torch.randint(256, (*shape, length), dtype=torch.uint8)
    if fill is not None:
        blocks.fill_(fill)
    for at in _HALVES.get(kind, (0,)):
        blocks[..., at : at + 2] = (torch.randn(*shape, 1) / size / 8).half().view(torch.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = torch.randint(118, 125, shape)
    return blocks


def weight_of(kind, blocks, column_order=()):
    blocks = blocks.flatten(1)
    with np.errstate(all="ignore"):
        values = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind]))
    if column_order:
        values = values.unflatten(1, (-1, 32))[:, np.argsort(column_order)].flatten(1)
    quantized = Quantized(kind, blocks.__getitem__, column_order)
    return Weight(tuple(values.shape), torch.float32, values.__getitem__, quantized)


def random_weight(kind, rows, columns):
    return weight_of(kind, random_blocks(kind, rows, columns))
