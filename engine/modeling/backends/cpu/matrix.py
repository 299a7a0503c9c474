"""Packs weights into the form that the kernels read."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from ctypes import addressof, byref
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.backends.cpu import abi
from engine.modeling.backends.cpu.formats import format_of
from engine.modeling.backends.tensors import vectors_of
from engine.modeling.weights.weight import Weight
from engine.system.pages import Arena, return_freed_pages
from engine.system.threads import start_kernel_threads

_HEAD = "lm_head.weight"


class _Layout(NamedTuple):
    format: abi.Format
    column_order: tuple[int, ...] = ()


class Packer:
    """A matrix stays in its weights' encoding, unless `roundings` names it."""

    def __init__(
        self, weights: Mapping[str, Weight], roundings: Mapping[str, str], arena: Arena
    ) -> None:
        self._weights, self._roundings, self._arena = weights, roundings, arena
        self._matrices: dict[object, abi.Matrix] = {}  # so that a tied weight is held once
        self.kept: list[object] = []  # the memory behind all that it has given

    def with_more(self, weights: Mapping[str, Weight], roundings: Mapping[str, str]) -> "Packer":
        """For a second graph, which shares each matrix that it takes in the same format."""
        more = copy.copy(self)
        more._weights = {**self._weights, **weights}
        more._roundings = {**self._roundings, **roundings}
        return more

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
        """One projection's rows after another's. Each run of one layout has panels of its own."""
        specs = op.weights
        names = [name for name in specs if name.endswith(".weight")]
        scales = self._outlier_scales(op.x) if isinstance(op, ops.Linear) else None
        runs = itertools.groupby(names, partial(self._layout, op))
        layouts = [(layout, [*own]) for layout, own in runs]
        is_gated = isinstance(op, ops.Linear) and op.is_gated and len(layouts) == 1
        rest = None
        for layout, own in reversed(layouts):
            weights = [self._weights[name] for name in own]
            bias_names = (name.removesuffix("weight") + "bias" for name in own)
            biases = [self._weights[name] for name in bias_names if name in specs]
            key = *weights, *biases, layout, is_gated, scales is None, rest
            if key not in self._matrices:
                self._matrices[key] = self._empty(layout, weights, is_gated, rest)
                _fill(self._matrices[key], layout, weights, biases, scales)
                return_freed_pages()
            rest = addressof(self._matrices[key])
        return self._matrices[key]

    def _layout(self, op: ops.Linear | ops.Embedding, name: str) -> _Layout:
        """A table of positions is never rounded. A tied embedding follows the head."""
        weight = self._weights[name]
        blocks = weight.quantized
        may_round = op.may_quantize if isinstance(op, ops.Linear) else not op.by_position
        name = _HEAD if weight is self._weights.get(_HEAD) else name
        rounding = self._roundings.get(name) if may_round else None
        form = format_of(weight.encoding, blocks.type if blocks else None, rounding)
        if blocks and form == blocks.type:
            return _Layout(form, blocks.column_order)
        return _Layout(form)

    def _empty(
        self, layout: _Layout, weights: Sequence[Weight], is_gated: bool, rest: int | None
    ) -> abi.Matrix:
        shape = sum(each.shape[0] for each in weights) // (1 + is_gated), weights[0].shape[1]
        matrix = abi.Matrix(None, abi.matrix_format(layout.format), *shape, is_gated, rest)
        panels = self._arena.take(abi.kernels().tokenrace_matrix_bytes(byref(matrix)))
        order = torch.tensor(layout.column_order, dtype=torch.int64)
        matrix.panels = panels.data_ptr()
        matrix.column_order = order.data_ptr() if len(order) else None
        self.kept += panels, order, matrix
        return matrix

    def _outlier_scales(self, op: ops.Op) -> Tensor | None:
        """What moves from a norm's large gains into the next matrix.

        In int8, one huge input would leave the 63 that share its step only a few levels.
        """
        if not (self._roundings and isinstance(op, ops.Norm) and op.has_outliers and op.gain):
            return None
        if self._weights[_HEAD].quantized:  # its blocks cannot take them
            return None
        sizes = self._weights[op.gain].read().float().abs()
        return (sizes / sizes.median()).nan_to_num(1, posinf=1).clamp(min=1)


def _fill(
    matrix: abi.Matrix,
    layout: _Layout,
    weights: Sequence[Weight],
    biases: Sequence[Weight],
    scales: Tensor | None,
) -> None:
    all_biases = torch.cat([each.read().float() for each in biases]) if biases else None
    first = 0
    for weight in weights:
        for part in weight.slices():
            if weight.quantized and weight.quantized.type == layout.format:
                rows, source_format = weight.quantized.rows(part).contiguous(), matrix.format
            else:
                rows = weight.rows(part) if scales is None else weight.rows(part) * scales
                if isinstance(layout.format, torch.dtype) and layout.format.is_floating_point:
                    rows = rows.to(layout.format)
                source_format = abi.FORMATS.index(rows.dtype)
            bias = None if all_biases is None else all_biases[first:].data_ptr()
            source = abi.Source(
                rows.data_ptr(), bias, source_format, len(rows), *rows.stride(), first
            )
            abi.kernels().tokenrace_pack(byref(matrix), byref(source), start_kernel_threads())
            first += len(rows)
