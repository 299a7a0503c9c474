"""A layer's weights and biases, in the order in which the kernels read them."""

from ctypes import byref

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from engine.modeling.backends.cpu import abi
from engine.system.pages import Arena
from engine.system.threads import start_kernel_threads

INT8_BYTES = 1 + 2 / 64  # for each weight: 64 share a bfloat16 step


def held_dtype(*stored: torch.dtype | None) -> torch.dtype:
    """Weights stay as they are stored, if the kernels read that and all of a matrix agrees."""
    first = stored[0]
    return first if first and first in abi.FORMATS[:3] and {*stored} == {first} else torch.float32


def by_output(module: torch.nn.Module, weight: Tensor) -> Tensor:
    """A module's weight with a row for each output, as `Matrix.fill` takes it."""
    return weight.T if isinstance(module, Conv1D) else weight


class Matrix:
    """`dtype` may be int8. A gated matrix has twice `outputs` rows: its gates, then its values."""

    def __init__(
        self, outputs: int, inputs: int, dtype: torch.dtype, arena: Arena, is_gated: bool = False
    ) -> None:
        self.outputs, self.inputs, self.dtype, self.is_gated = outputs, inputs, dtype, is_gated
        self._kernels = abi.kernels()
        self.abi = abi.Matrix(None, abi.FORMATS.index(dtype), outputs, inputs, is_gated)
        self._panels = arena.take(self._kernels.tokenrace_matrix_bytes(byref(self.abi)))
        self.abi.panels = self._panels.data_ptr()

    def fill(self, first: int, rows: Tensor, biases: Tensor | None = None) -> None:
        """Sets some rows, from [count, inputs] with any strides."""
        count, all_rows = len(rows), self.outputs * (1 + self.is_gated)
        assert rows.shape[1] == self.inputs and 0 <= first <= all_rows - count
        rows = rows.to(held_dtype(rows.dtype) if self.dtype == torch.int8 else self.dtype)
        source = abi.Source(
            rows.data_ptr(), None, abi.FORMATS.index(rows.dtype), count, *rows.stride(), first
        )
        if biases is not None:
            biases = biases.float().reshape(count).contiguous()
            source.bias = biases.data_ptr()
        self._kernels.tokenrace_pack(byref(self.abi), byref(source), start_kernel_threads())
