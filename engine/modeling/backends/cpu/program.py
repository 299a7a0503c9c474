"""Compiles a graph into steps that one native call runs, with no Python between them."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from ctypes import byref

import torch
from torch import Tensor

from engine.modeling import graph as g
from engine.modeling.backends.cpu import abi
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch
from engine.modeling.kv_cache import KVShape
from engine.system.threads import start_kernel_threads


class Program:
    """`kv_shapes` are those of the cache, if that has more layers than the graph."""

    may_use_vnni = True  # the results are the same without

    def __init__(self, graph: g.Graph, packer: Packer, kv_shapes: Sequence[KVShape] = ()) -> None:
        self._kernels, self._kept = abi.kernels(), packer.kept
        self._kv_shapes = kv_shapes or graph.kv_shapes
        self._selected = graph.selected
        self._views, widths = _assign_buffers(graph)
        steps = [self._step(op, packer) for op in graph.ops if type(op) not in (g.Input, g.Columns)]
        self._steps = (abi.Step * len(steps))(*steps)

        # Inputs and outputs are tensors of their own, and all other buffers share one.
        self._inputs = [self._views[op] for op in graph.inputs]
        self._outputs = [(self._views[op], op in self._selected) for op in graph.outputs]
        assert all(view.width == view.stride for view, _ in self._outputs)
        apart = {self._views[op].buffer for op in (*graph.inputs, *graph.outputs)}
        shared = (0 if n in apart else width + -width % 16 for n, width in enumerate(widths))
        *self._starts, self._shared_width = itertools.accumulate(shared, initial=0)

    def run(
        self, batch: ForwardBatch | None, cache: Tensor | None, *inputs: Tensor
    ) -> list[Tensor]:
        """`cache` has a row for each block. A graph may need neither it nor the batch."""
        tokens = len(inputs[0] if batch is None else batch.token_ids)
        call = abi.Pass(tokens, may_use_vnni=self.may_use_vnni)
        if batch is not None:
            call.logit_count, call.chunks = len(batch.logit_indices), len(batch.chunks)
            for name in ForwardBatch._fields[3:]:
                setattr(call, name, getattr(batch, name).data_ptr())
        if cache is not None:
            call.cache, call.block_stride = cache.data_ptr(), cache.stride(0)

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

    def _step(self, op: g.Op, packer: Packer) -> abi.Step:
        """The kernels check nothing, so shapes are asserted here."""
        views = self._views
        step = abi.Step(is_selected=op in self._selected, out=views[op])
        assert len({each in self._selected for each in op.inputs}) <= 1
        match op:
            case g.Embedding():
                step.kind, step.by_position = abi.Kind.EMBED, op.by_position
                step.matrix, step.adds = packer.matrix(op), bool(op.residual)
            case g.Norm():
                assert op.width % op.size == 0
                step.kind, step.source, step.size = abi.Kind.NORM, views[op.x], op.size
                step.factors, step.shifts, *_ = *packer.norm(op), None
                step.epsilon = op.epsilon
            case g.Linear():
                step.kind, step.source = abi.Kind.LINEAR, views[op.x]
                step.matrix, step.adds = packer.matrix(op), bool(op.residual)
                step.activation = abi.ACTIVATIONS.index(op.activation)
            case g.Angles():
                step.kind, step.scale = abi.Kind.ANGLES, op.scale
                step.factors = packer.floats(torch.tensor(op.frequencies, dtype=torch.float32))
            case g.Rotary():
                step.kind, step.source = abi.Kind.ROTATE, views[op.angles]
            case g.Attention():
                assert op.state == self._kv_shapes[op.layer] and op not in self._selected
                step.kind, step.source = abi.Kind.ATTEND, views[op.query]
                step.keys, step.values = views[op.key], views[op.value]
                step.cache_offset = floats_in_block(self._kv_shapes[: op.layer])
                step.scale, step.softcap = op.params.scale, op.params.softcap or 0
                step.size, step.window = op.state.key_size, min(op.params.window or 0, 2**62)
            case g.Select():
                assert op.x not in self._selected
                step.kind, step.source = abi.Kind.SELECT, views[op.x]
            case _:
                raise NotImplementedError(f"the CPU kernels have no {type(op).__name__}")
        return step


def floats_in_block(shapes: Sequence[KVShape]) -> int:
    return BLOCK_SIZE * sum(each.numbers_per_token for each in shapes)


def _assign_buffers(graph: g.Graph) -> tuple[dict[g.Op, abi.View], list[int]]:
    """Where each result lies, and each buffer's width. One that nothing will read is used again."""
    views: dict[g.Op, abi.View] = {}
    widths: list[int] = []
    free: dict[tuple[bool, int], list[int]] = defaultdict(list)
    holders: dict[int, set[g.Op]] = defaultdict(set)
    for op in graph.ops:
        if isinstance(op, g.Columns):
            whole = views[op.x]
            views[op] = abi.View(whole.buffer, whole.column + op.start, op.width, whole.stride)
        elif overwritten := op.x if isinstance(op, g.Rotary) else getattr(op, "residual", None):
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
