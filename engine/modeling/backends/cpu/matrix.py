"""Packs weights into the form that the kernels read."""

from collections.abc import Mapping
from ctypes import byref

import torch
from torch import Tensor

from engine.modeling import graph as g
from engine.modeling.backends.cpu import abi
from engine.modeling.weights import Weight
from engine.system.pages import Arena
from engine.system.threads import start_kernel_threads

INT8_BYTES = 1 + 2 / 64  # for each weight: 64 share a bfloat16 step


class Packer:
    """A matrix stays in its weights' encoding, unless there is a `quantization`."""

    def __init__(
        self, weights: Mapping[str, Weight], quantization: torch.dtype | None, arena: Arena
    ) -> None:
        self._weights, self._quantization, self._arena = weights, quantization, arena
        self._matrices: dict[object, abi.Matrix] = {}  # so that a tied weight is held once
        self.kept: list[Tensor] = []  # the memory behind all that it has given

    def floats(self, numbers: Tensor) -> int:
        """The address of a float32 copy."""
        self.kept.append(numbers.to(torch.float32, copy=True).contiguous())
        return self.kept[-1].data_ptr()

    def norm(self, op: g.Norm) -> list[int]:
        """Its gains, and any shifts."""
        scales = self._outlier_scales(op)
        tensors = (self._weights[name].read() for name in op.weights)
        return [self.floats(each if scales is None else each / scales) for each in tensors]

    def matrix(self, op: g.Linear | g.Embedding) -> abi.Matrix:
        """One projection's rows after another's. A table of positions is never quantized."""
        weights = [self._weights[name] for name in op.weights if name.endswith(".weight")]
        biases = [self._weights[name] for name in op.weights if name.endswith(".bias")]
        encodings = {each.encoding for each in weights}
        encoding = encodings.pop() if len(encodings) == 1 else torch.float32
        if isinstance(op, g.Linear) or not op.by_position:
            encoding = self._quantization or encoding
        is_gated = isinstance(op, g.Linear) and op.activation == "swiglu"
        scales = self._outlier_scales(op.x) if isinstance(op, g.Linear) else None

        key = (*weights, *biases, encoding, is_gated, scales is None)
        if key not in self._matrices:
            shape = sum(each.shape[0] for each in weights) // (1 + is_gated), weights[0].shape[1]
            matrix = abi.Matrix(None, abi.FORMATS.index(encoding), *shape, is_gated)
            self.kept.append(self._arena.take(abi.kernels().tokenrace_matrix_bytes(byref(matrix))))
            matrix.panels = self.kept[-1].data_ptr()
            _fill(matrix, weights, biases, scales)
            self._matrices[key] = matrix
        return self._matrices[key]

    def _outlier_scales(self, op: g.Op) -> Tensor | None:
        """What moves from a norm's large gains into the next matrix.

        In int8, one huge input would leave the 63 that share its step only a few levels.
        """
        if not (self._quantization and isinstance(op, g.Norm) and op.has_outliers):
            return None
        sizes = self._weights[f"{op.name}.weight"].read().float().abs()
        return (sizes / sizes.median()).nan_to_num(1, posinf=1).clamp(min=1)


def _fill(
    matrix: abi.Matrix, weights: list[Weight], biases: list[Weight], scales: Tensor | None
) -> None:
    all_biases = torch.cat([each.read().float() for each in biases]) if biases else None
    encoding, first = abi.FORMATS[matrix.format], 0
    for weight in weights:
        for _, rows in weight.chunks():
            rows = rows if scales is None else rows * scales
            rows = rows if encoding == torch.int8 else rows.to(encoding)
            bias = None if all_biases is None else all_biases[first:].data_ptr()
            form = abi.FORMATS.index(rows.dtype), len(rows), *rows.stride()
            source = abi.Source(rows.data_ptr(), bias, *form, first)
            abi.kernels().tokenrace_pack(byref(matrix), byref(source), start_kernel_threads())
            first += len(rows)
