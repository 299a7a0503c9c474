"""Compiles a graph into steps that one native call runs, with no Python between them."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from ctypes import byref

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.backends.cpu import abi
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.memory import CacheMemory, numbers_in_block
from engine.modeling.cache_spec import AttentionLayer
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.graph import Graph
from engine.system.threads import start_kernel_threads

_KINDS = {
    ops.Embedding: abi.Kind.EMBED,
    ops.Select: abi.Kind.SELECT,
    ops.Norm: abi.Kind.NORM,
    ops.Angles: abi.Kind.ANGLES,
    ops.Rotary: abi.Kind.ROTATE,
    ops.Multiply: abi.Kind.MULTIPLY,
    ops.Scale: abi.Kind.MULTIPLY,
    ops.Linear: abi.Kind.LINEAR,
    ops.Experts: abi.Kind.EXPERTS,
    ops.Attention: abi.Kind.ATTEND,
    ops.Convolution: abi.Kind.CONVOLVE,
    ops.DeltaRule: abi.Kind.DELTA_RULE,
}
# An operation's inputs, to the fields of its step.
_VIEWS = {"x": "source", "query": "source", "key": "keys", "value": "values"}
_VIEWS |= dict.fromkeys(("gate", "gates", "scores"), "gates")


class Program:
    """`layers` are those of the cache, if that has more than the graph."""

    may_use_vnni = True  # the results are the same without

    def __init__(self, graph: Graph, packer: Packer, layers: Sequence[AttentionLayer] = ()) -> None:
        self._kernels, self._kept = abi.kernels(), packer.kept
        self._layers = layers or graph.cache_spec.layers
        self._selected, self._state_places = graph.selected, graph.state_places
        self._views, widths = _assign_buffers(graph)
        steps = [
            self._step(op, packer) for op in graph.ops if type(op) not in (ops.Input, ops.Columns)
        ]
        self._steps = (abi.Step * len(steps))(*steps)

        # Inputs and outputs are tensors of their own, and all other buffers share one.
        self._inputs = [self._views[op] for op in graph.inputs]
        self._outputs = [(self._views[op], op in self._selected) for op in graph.outputs]
        assert all(view.width == view.stride for view, _ in self._outputs)
        apart = {self._views[op].buffer for op in (*graph.inputs, *graph.outputs)}
        shared = (0 if n in apart else width + -width % 16 for n, width in enumerate(widths))
        *self._starts, self._shared_width = itertools.accumulate(shared, initial=0)

    def run(
        self, batch: ForwardBatch | None, cache: CacheMemory | None, *inputs: Tensor
    ) -> list[Tensor]:
        """A graph may need neither a cache nor a batch."""
        tokens = len(inputs[0] if batch is None else batch.token_ids)
        call = abi.Pass(tokens, may_use_vnni=self.may_use_vnni)
        if batch is not None:
            call.logit_count, call.chunks = len(batch.logit_indices), len(batch.chunks)
            for name in ("token_ids", "positions", "query_starts", "logit_indices", "block_tables"):
                setattr(call, name, getattr(batch, name).data_ptr())
            if cache is not None:
                cache.lend_to(call, batch, bool(self._state_places))

        shared = torch.empty(tokens, self._shared_width, dtype=torch.float32)
        base = shared.data_ptr()
        buffers = array("Q", [base + 4 * tokens * start for start in self._starts])
        inputs, outputs = tuple(each.contiguous() for each in inputs), []
        for view, tensor in zip(self._inputs, inputs, strict=True):
            assert tensor.dtype == torch.float32 and tensor.numel() == tokens * view.width
            buffers[view.buffer] = tensor.data_ptr()
        for view, is_selected in self._outputs:
            rows = call.logit_count if is_selected else tokens
            outputs.append(shared.new_empty(rows, view.width))
            buffers[view.buffer] = outputs[-1].data_ptr()
        call.buffers = buffers.buffer_info()[0]

        steps, threads = self._steps, start_kernel_threads()
        if not self._kernels.tokenrace_run(steps, len(steps), byref(call), threads):
            raise MemoryError("the CPU kernels could not allocate their scratch memory")
        return outputs

    def _step(self, op: ops.Op, packer: Packer) -> abi.Step:
        """The kernels check nothing, so shapes are asserted here."""
        assert len({each in self._selected for each in op.inputs}) <= 1
        views, fields = self._views, vars(op)
        step = abi.Step(_KINDS[type(op)], op in self._selected, out=views[op])
        step.factors, step.shifts = packer.vectors(op)
        step.adds = bool(fields.get("residual"))
        step.activation = abi.ACTIVATIONS.index(fields.get("activation"))
        for name, view in _VIEWS.items():
            if given := fields.get(name):
                setattr(step, view, views[given])

        def pack(*layers: ops.Linear | ops.Embedding) -> None:
            step.matrices = (abi.Matrix * len(layers))(*map(packer.matrix, layers))

        match op:
            case ops.Embedding():
                pack(op)
                step.by_position, step.scale = op.by_position, op.scale
            case ops.Norm():
                assert op.width % op.size == 0
                step.size, step.epsilon = op.size, op.epsilon
            case ops.Linear():
                pack(op)
                step.scale, step.softcap = op.scale, op.softcap or 0
            case ops.Experts():
                pack(*(layer for number in range(op.count) for layer in op.expert(number)))
                step.size, step.renormalizes = op.top_k, op.renormalizes
            case ops.Multiply():
                assert op.gate.width in (1, op.width)
            case ops.Angles():
                step.scale, step.growth, step.size = op.scale, op.growth, op.period
                step.cache_offset = op.offset
            case ops.Rotary():
                assert op.width % op.head_size == 0
                step.source, step.size = views[op.angles], op.head_size
            case ops.Attention():
                stored = self._layers[op.layer]
                step.kv_heads, step.size, _ = op.shape
                assert (op.shape, op.as_layer.has_window) == (stored.shape, stored.has_window)
                step.cache_offset = numbers_in_block(self._layers[: op.layer], stored.has_window)
                step.scale, step.softcap = op.params.scale, op.params.softcap or 0
                step.window = min(op.params.window or 0, 2**62)
            case ops.Convolution():
                step.size, step.ring_offset = op.size, self._state_places[op].inputs
            case ops.DeltaRule():
                step.size = op.key_size
                step.cache_offset, step.ring_offset = self._state_places[op]
        return step


def _assign_buffers(graph: Graph) -> tuple[dict[ops.Op, abi.View], list[int]]:
    """Where each result lies, and each buffer's width. One that nothing will read is used again."""
    views: dict[ops.Op, abi.View] = {}
    widths: list[int] = []
    free: dict[tuple[bool, int], list[int]] = defaultdict(list)
    holders: dict[int, set[ops.Op]] = defaultdict(set)
    for op in graph.ops:
        if isinstance(op, ops.Columns):
            whole = views[op.x]
            views[op] = abi.View(whole.buffer, whole.column + op.start, op.width, whole.stride)
        elif overwritten := op.x if isinstance(op, ops.Rotary) else getattr(op, "residual", None):
            assert overwritten in graph.dead_after[op], "an overwritten result is read again"
            assert overwritten.width == op.width
            views[op] = views[overwritten]
        elif unused := free[op in graph.selected, op.width]:
            views[op] = abi.View(unused.pop(), 0, op.width, op.width)
        else:
            views[op] = abi.View(len(widths), 0, op.width, op.width)
            widths.append(op.width)
        holders[views[op].buffer].add(op)
        for each in graph.dead_after[op]:
            holders[buffer := views[each].buffer].remove(each)
            if not holders[buffer]:
                free[each in graph.selected, widths[buffer]].append(buffer)
    return views, widths
