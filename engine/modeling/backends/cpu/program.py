"""Records a forward pass once, as steps that one native call then runs, with no Python between."""

import itertools
import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from ctypes import byref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.attention import AttentionParams, KVShape
from engine.modeling.backends.cpu import abi
from engine.modeling.backends.cpu.abi import Activation, Kind
from engine.modeling.backends.cpu.kv_cache import Cache, layer_offsets
from engine.modeling.backends.cpu.matrix import Matrix
from engine.modeling.forward_batch import ForwardBatch
from engine.system.threads import start_kernel_threads

_LAYOUT_ARRAYS = ForwardBatch._fields[1:]


@dataclass(frozen=True, eq=False)
class _Buffer:
    number: int
    width: int
    is_selected: bool


@dataclass(frozen=True)
class Rows:
    """Stands for a float32 tensor of [tokens, width] while a pass is recorded."""

    buffer: _Buffer
    column: int
    width: int

    def split(self, *widths: int) -> list["Rows"]:
        assert sum(widths) == self.width
        columns = itertools.accumulate(widths, initial=self.column)
        return [replace(self, column=c, width=w) for c, w in zip(columns, widths, strict=False)]


class Norm(NamedTuple):
    """Of each len(gains) numbers in a row: a layer norm if it has shifts, or else an RMS norm."""

    gains: Tensor
    shifts: Tensor | None
    epsilon: float


class Program:
    """The kernels check nothing, so each step's shapes are asserted here."""

    may_use_vnni = True  # the results are the same without

    def __init__(self, earlier_layers: Sequence[KVShape] = ()) -> None:
        self.shapes = list(earlier_layers)  # of the cache: `attend` adds a layer
        self._kernels = abi.kernels()
        self._steps: list[abi.Step] = []
        self._kept: list[object] = []  # what the steps point to
        self._widths: list[int] = []  # of each buffer
        self._free: dict[tuple[bool, int], list[int]] = defaultdict(list)
        self._given: list[Rows] = []

    def given(self, width: int) -> Rows:
        """The next of the tensors that `run` takes. These come before any step."""
        assert not self._steps
        self._given.append(self._new(width))
        return self._given[-1]

    def embed(self, table: Matrix, by_position: bool = False, add_to: Rows | None = None) -> Rows:
        out = add_to or self._new(table.inputs)
        assert out.width == table.inputs
        self._add(Kind.EMBED, out, matrix=table, by_position=by_position, adds=bool(add_to))
        return out

    def wanted(self, x: Rows) -> Rows:
        """The rows of the tokens that get logits."""
        assert not x.buffer.is_selected
        return self._add(Kind.SELECT, self._new(x.width, is_selected=True), source=x)

    def norm(self, x: Rows, norm: Norm) -> Rows:
        gains, shifts, epsilon = norm
        assert x.width % len(gains) == 0 and (shifts is None or shifts.shape == gains.shape)
        fields = {"factors": gains, "shifts": shifts, "size": len(gains), "epsilon": epsilon}
        return self._add(Kind.NORM, self._new(x.width, x.buffer.is_selected), source=x, **fields)

    def angles(self, frequencies: Tensor, scale: float) -> Rows:
        """What `rotate` needs to know of each token's position."""
        out = self._new(2 * len(frequencies))
        return self._add(Kind.ANGLES, out, factors=frequencies, scale=scale)

    def rotate(self, heads: Rows, angles: Rows) -> Rows:
        """In place."""
        assert heads.width % angles.width == 0
        return self._add(Kind.ROTATE, heads, source=angles)

    def linear(
        self, x: Rows, matrix: Matrix, gelu: bool = False, add_to: Rows | None = None
    ) -> Rows:
        """A gated matrix gives silu(gate) * value."""
        out = add_to or self._new(matrix.outputs, x.buffer.is_selected)
        assert (x.width, out.width) == (matrix.inputs, matrix.outputs)
        assert x.buffer.is_selected == out.buffer.is_selected
        activation = Activation.SILU_GATE if matrix.is_gated else Activation(gelu)
        fields = {"matrix": matrix, "activation": activation, "adds": bool(add_to)}
        return self._add(Kind.LINEAR, out, source=x, **fields)

    def attend(
        self, query: Rows, key: Rows, value: Rows, heads: int, params: AttentionParams
    ) -> Rows:
        """Caches the keys and values, which have this many heads, as the next layer's."""
        shape = KVShape(heads, key.width // heads, value.width // heads)
        assert key.width % heads == value.width % heads == 0
        if query.width % key.width:
            raise InputError(f"its attention heads do not share its {heads} key heads evenly")
        self.shapes.append(shape)
        return self._add(
            Kind.ATTEND,
            self._new(query.width // key.width * value.width),
            source=query,
            keys=key,
            values=value,
            size=shape.key_size,
            cache_offset=layer_offsets(self.shapes)[-2],
            scale=params.scale,
            window=min(params.window or 0, 2**62),
            softcap=params.softcap or 0,
        )

    def finish(self, result: Rows) -> "Program":
        """`result` is what `run` returns."""
        self._result = result
        self._array = (abi.Step * len(self._steps))(*self._steps)
        apart = {each.buffer.number for each in (*self._given, result)}
        inner = (0 if n in apart else width + -width % 16 for n, width in enumerate(self._widths))
        *self._starts, self._inner_width = itertools.accumulate(inner, initial=0)
        return self

    def run(
        self, *given: Tensor, batch: ForwardBatch | None = None, cache: Cache | None = None
    ) -> Tensor:
        """Steps that look at tokens need the layout, and `attend` needs the cache too."""
        tokens = len(given[0] if batch is None else batch.token_ids)
        call = abi.Pass(tokens, may_use_vnni=self.may_use_vnni)
        if batch is not None:
            call.logit_count, call.chunks = len(batch.logit_indices), len(batch.block_table_starts)
            for name in _LAYOUT_ARRAYS:
                setattr(call, name, getattr(batch, name).data_ptr())
        if self.shapes:
            assert cache is not None and cache.shapes[: len(self.shapes)] == self.shapes
            call.cache, call.block_stride = cache.numbers.data_ptr(), cache.stride

        last = self._result
        count = call.logit_count if last.buffer.is_selected else tokens
        result = torch.empty(count, last.width, dtype=torch.float32)
        inner = torch.empty(tokens, self._inner_width, dtype=torch.float32)
        base = inner.data_ptr()
        buffers = array("Q", [base + 4 * tokens * start for start in self._starts])
        given = tuple(each.contiguous() for each in given)
        for rows, tensor in zip(self._given, given, strict=True):
            assert tensor.dtype == torch.float32 and tensor.numel() == tokens * rows.width
            buffers[rows.buffer.number] = tensor.data_ptr()
        buffers[last.buffer.number] = result.data_ptr()
        call.buffers = buffers.buffer_info()[0]

        steps, threads = self._array, start_kernel_threads()
        if not self._kernels.tokenrace_run(steps, len(steps), byref(call), threads):
            raise MemoryError("the CPU kernels could not allocate their scratch memory")
        return result

    def _new(self, width: int, is_selected: bool = False) -> Rows:
        """Once nothing refers to a buffer, no later step can read it, so it is used again."""
        free = self._free[is_selected, width]
        if not free:
            free.append(len(self._widths))
            self._widths.append(width)
        buffer = _Buffer(free.pop(), width, is_selected)
        weakref.finalize(buffer, free.append, buffer.number)
        return Rows(buffer, 0, width)

    def _add(self, kind: int, out: Rows, **fields: Any) -> Rows:
        step = abi.Step(kind, out.buffer.is_selected)
        for name, value in (fields | {"out": out}).items():
            if isinstance(value, Rows):
                value = abi.View(value.buffer.number, value.column, value.width, value.buffer.width)
            elif isinstance(value, Matrix):
                self._kept.append(value)
                value = value.abi
            elif isinstance(value, Tensor):
                self._kept.append(copy := value.to(torch.float32, copy=True).contiguous())
                value = copy.data_ptr()
            setattr(step, name, value)
        self._steps.append(step)
        return out
