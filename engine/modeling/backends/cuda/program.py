"""A graph as launches. It never waits for the device, so a CUDA graph can capture it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.backends.cuda.kernels import launch, rows
from engine.modeling.backends.cuda.kv_cache import TileLists, TritonKVCache
from engine.modeling.backends.cuda.products import Products
from engine.modeling.backends.cuda.recurrent import RecurrentLayer
from engine.modeling.backends.cuda.tiles import ROW_TILE, Chip, padded
from engine.modeling.backends.tensors import Held, tensors_on
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import KVCache
from engine.modeling.ops import Op
from engine.modeling.weights.weight import Weight


class Program:
    """Products and attention take their operands in `dtype`. All else is float32."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Weight],
        dtype: torch.dtype,
        device: torch.device,
        most_tokens: int,
        held: Held | None = None,
    ) -> None:
        self.graph, self._dtype, self.device = graph, dtype, device
        self._tensors = tensors_on(graph, weights, dtype, device, held)
        self._operands = _operands(graph)
        self._products = Products(dtype, Chip.of(device), most_tokens)

    def __call__(self, batch: ForwardBatch, cache: KVCache) -> Tensor:
        return self.outputs(batch, cache)[0]

    def outputs(self, batch: ForwardBatch, cache: KVCache, *inputs: Tensor) -> list[Tensor]:
        assert isinstance(cache, TritonKVCache)
        with torch.cuda.device(self.device):
            return self.run(batch, cache, [self.logits(len(batch.logit_indices))], inputs)

    def logits(self, count: int) -> Tensor:
        """Room for this many rows. Each starts at a multiple of 16, for the sake of wide loads."""
        width = self.graph.outputs[0].width
        room = torch.empty(count, width + -width % 16, dtype=torch.float32, device=self.device)
        return room[:, :width]

    def run(
        self,
        batch: ForwardBatch,
        cache: TritonKVCache,
        rooms: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> list[Tensor]:
        """The first outputs go to `rooms`."""
        graph, tile_lists, counts = self.graph, TileLists(), batch.counts.unbind()
        sizes = len(batch.token_ids), len(batch.logit_indices)
        values: dict[Op, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
        placed = dict(zip(graph.outputs, rooms, strict=False))
        turned: dict[Op | None, Tensor] = {}  # the angles of each Rotary, which attention applies
        for op in graph.ops:
            is_selected = op in graph.selected
            if isinstance(op, ops.Input):
                y = values[op]
            elif isinstance(op, ops.Columns):
                y = values[op.x][:, op.start : op.start + op.width]
            elif isinstance(op, ops.Rotary):
                y, turned[op] = values[op.x], values[op.angles]
            else:
                dtype = self._dtype if op in self._operands else torch.float32
                shape = sizes[is_selected], op.width
                y = placed[op] if op in placed else rooms[0].new_empty(shape, dtype=dtype)
                if isinstance(op, ops.Attention):
                    qkv = [values[x] for x in (op.query, op.key, op.value) if x]
                    angles, sinks = (turned.get(op.query), turned.get(op.key)), self._tensors[op][1]
                    cache.rotate_and_attend(
                        op.layer, batch, qkv, angles, op.params, sinks, y, tile_lists
                    )
                elif sizes[is_selected]:
                    self._launch(op, values, batch, cache, counts[is_selected], y)
            values[op] = y
            for each in graph.dead_after[op]:
                del values[each]
        return [values[op] for op in graph.outputs]

    def _launch(
        self,
        op: Op,
        values: dict[Op, Tensor],
        batch: ForwardBatch,
        cache: TritonKVCache,
        count: Tensor,
        y: Tensor,
    ) -> None:
        weight, bias, *_ = tensors = self._tensors[op]
        residual = values[added] if (added := getattr(op, "residual", None)) else None
        by_tile = len(y), -(-op.width // ROW_TILE)
        match op:
            case ops.Embedding():
                indices = batch.positions if op.by_position else batch.token_ids
                given = weight, indices, residual, y, op.width, op.width, op.scale
                launch(rows.gather, by_tile, *given, ROW_TILE)
            case ops.Select():
                x = values[op.x]
                given = x, batch.logit_indices, None, y, op.width, x.stride(0), 1
                launch(rows.gather, by_tile, *given, ROW_TILE)
            case ops.Multiply():
                x, gate = values[op.x], values[op.gate]
                how = x.stride(0), gate.stride(0), op.width, op.gate.width == 1, op.activation
                launch(rows.multiply, by_tile, x, gate, residual, y, *how, ROW_TILE)
            case ops.Scale():
                x = values[op.x]
                how = x.stride(0), 0, op.width, True, None
                launch(rows.multiply, by_tile, x, weight, None, y, *how, ROW_TILE)
            case ops.Angles():
                size, form = len(op.frequencies), (float(op.scale), op.growth, op.period, op.offset)
                arguments = batch.positions, weight, y, *form, size, padded(size)
                launch(rows.angles, (len(y),), *arguments, num_warps=2)
            case ops.Norm():
                x, parts = values[op.x], op.width // op.size
                tile = padded(parts), padded(op.size)
                launch(
                    rows.norm,
                    (len(y),),
                    *(x, weight, bias, residual, y, x.stride(0), float(op.epsilon)),
                    *(parts, op.size, *tile),
                    num_warps=min(16, max(1, tile[0] * tile[1] // 512)),
                )
            case ops.Linear():
                self._products.linear(op, values[op.x], tensors, residual, count, y)
            case ops.Experts():
                x, scores = values[op.x], values[op.scores]
                self._products.experts(op, x, scores, tensors, residual, count, y)
            case ops.Convolution():
                layer = RecurrentLayer(batch, cache.state, self.graph.state_places[op])
                layer.convolve(op, values[op.x], tensors, y)
            case ops.DeltaRule():
                layer = RecurrentLayer(batch, cache.state, self.graph.state_places[op])
                layer.delta_rule(op, [values[each] for each in op.inputs], tensors, y)
            case _:
                raise NotImplementedError(f"the Triton kernels have no {type(op).__name__}")


def _operands(graph: Graph) -> set[Op]:
    """The results that only products read, and that are therefore stored as they take them."""
    others = set(graph.outputs)
    for op in reversed(graph.ops):
        turned = (op.query, op.key) if isinstance(op, ops.Attention) else ()
        rotaries = (each for each in op.inputs if isinstance(each, ops.Rotary))
        assert all(each in turned for each in rotaries), "RoPE is applied by attention"
        if isinstance(op, ops.Linear | ops.Experts):
            others.update(x for name, x in vars(op).items() if isinstance(x, Op) and name != "x")
        elif op in others or not isinstance(op, ops.Select):
            others.update(op.inputs)
    return set(graph.ops) - others
