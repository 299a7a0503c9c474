"""Packs weights into the form that the kernels read."""

from collections.abc import Mapping
from ctypes import byref

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.backends.cpu import abi
from engine.modeling.backends.tensors import vectors_of
from engine.modeling.weights.weight import Weight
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

    def vectors(self, op: ops.Op) -> list[int | None]:
        """The addresses of its factors and its shifts."""
        scales, addresses = self._outlier_scales(op), list[int | None]()
        for each in vectors_of(op, self._weights):
            if each is not None:
                each = (each if scales is None else each / scales).clone().contiguous()
                self.kept.append(each)
            addresses.append(None if each is None else each.data_ptr())
        return addresses

    def matrix(self, op: ops.Linear | ops.Embedding) -> abi.Matrix:
        """One projection's rows after another's. A table of positions is never quantized."""
        weights = [self._weights[name] for name in op.weights if name.endswith(".weight")]
        biases = [self._weights[name] for name in op.weights if name.endswith(".bias")]
        encodings = {each.encoding for each in weights}
        encoding = encodings.pop() if len(encodings) == 1 else torch.float32
        if op.may_quantize if isinstance(op, ops.Linear) else not op.by_position:
            encoding = self._quantization or encoding
        is_gated = isinstance(op, ops.Linear) and op.is_gated
        scales = self._outlier_scales(op.x) if isinstance(op, ops.Linear) else None

        key = (*weights, *biases, encoding, is_gated, scales is None)
        if key not in self._matrices:
            shape = sum(each.shape[0] for each in weights) // (1 + is_gated), weights[0].shape[1]
            matrix = abi.Matrix(None, abi.matrix_format(encoding), *shape, is_gated)
            self.kept.append(self._arena.take(abi.kernels().tokenrace_matrix_bytes(byref(matrix))))
            matrix.panels = self.kept[-1].data_ptr()
            _fill(matrix, encoding, weights, biases, scales)
            self._matrices[key] = matrix
        return self._matrices[key]

    def _outlier_scales(self, op: ops.Op) -> Tensor | None:
        """What moves from a norm's large gains into the next matrix.

        In int8, one huge input would leave the 63 that share its step only a few levels.
        """
        if not (self._quantization and isinstance(op, ops.Norm) and op.has_outliers and op.gain):
            return None
        sizes = self._weights[op.gain].read().float().abs()
        return (sizes / sizes.median()).nan_to_num(1, posinf=1).clamp(min=1)


def _fill(
    matrix: abi.Matrix,
    encoding: torch.dtype,
    weights: list[Weight],
    biases: list[Weight],
    scales: Tensor | None,
) -> None:
    all_biases = torch.cat([each.read().float() for each in biases]) if biases else None
    first = 0
    for weight in weights:
        for _, rows in weight.chunks():
            rows = rows if scales is None else rows * scales
            rows = rows if encoding == torch.int8 else rows.to(encoding)
            bias = None if all_biases is None else all_biases[first:].data_ptr()
            form = abi.FORMATS.index(rows.dtype), len(rows), *rows.stride()
            source = abi.Source(rows.data_ptr(), bias, *form, first)
            abi.kernels().tokenrace_pack(byref(matrix), byref(source), start_kernel_threads())
            first += len(rows)
