"""A graph as launches. It never waits for the device, so a CUDA graph can capture it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from engine.modeling import graph as g
from engine.modeling.backends.cuda import tiles
from engine.modeling.backends.cuda.kernels import launch, rows
from engine.modeling.backends.cuda.kernels.linear import linear
from engine.modeling.backends.cuda.kv_cache import TritonKVCache
from engine.modeling.backends.cuda.tiles import padded
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.kv_cache import KVCache
from engine.modeling.weights import Weight, tensors_on

GATHER_TILE = 1024
NEIGHBOURS = 8  # tiles of tokens that run side by side, so that their inputs stay in the L2 cache


class Program:
    """Products and attention take their operands in `dtype`. All else is float32."""

    def __init__(
        self,
        graph: g.Graph,
        weights: Mapping[str, Weight],
        dtype: torch.dtype,
        device: torch.device,
        most_tokens: int,
    ) -> None:
        """A batch of more than `most_tokens` takes their tiles, and so compiles nothing new."""
        self._graph, self._dtype, self.device = graph, dtype, device
        self._tensors, self._chip = tensors_on(graph, weights, dtype, device), tiles.Chip.of(device)
        self._operands, self._most_tokens = _operands(graph), most_tokens

    def __call__(self, batch: ForwardBatch, cache: KVCache) -> Tensor:
        assert isinstance(cache, TritonKVCache)
        with torch.cuda.device(self.device):
            return self.run(batch, cache, self.logits(len(batch.logit_indices)))

    def logits(self, count: int) -> Tensor:
        """Room for this many rows. Each starts at a multiple of 16, for the sake of wide loads."""
        width = self._graph.outputs[0].width
        room = torch.empty(count, width + -width % 16, dtype=torch.float32, device=self.device)
        return room[:, :width]

    def run(self, batch: ForwardBatch, cache: TritonKVCache, logits: Tensor) -> Tensor:
        graph, tile_lists = self._graph, dict[int, Tensor]()
        counts = batch.counts.unbind()
        sizes = len(batch.token_ids), len(batch.logit_indices)
        values: dict[g.Op, Tensor] = {}
        turned: dict[g.Op, Tensor] = {}  # the angles of each Rotary, which attention applies
        for op in graph.ops:
            is_selected = op in graph.selected
            if isinstance(op, g.Columns):
                y = values[op.x][:, op.start : op.start + op.width]
            elif isinstance(op, g.Rotary):
                y, turned[op] = values[op.x], values[op.angles]
            else:
                dtype = self._dtype if op in self._operands else torch.float32
                shape, is_head = (sizes[is_selected], op.width), op is graph.outputs[0]
                y = logits if is_head else logits.new_empty(shape, dtype=dtype)
                if isinstance(op, g.Attention):
                    qkv, angles = [values[x] for x in op.inputs], turned.get(op.query)
                    cache.rotate_and_attend(op.layer, batch, qkv, angles, op.params, y, tile_lists)
                elif sizes[is_selected]:
                    self._launch(op, values, batch, counts[is_selected], y)
            values[op] = y
            for each in graph.dead_after[op]:
                del values[each]
        return logits

    def _launch(
        self, op: g.Op, values: dict[g.Op, Tensor], batch: ForwardBatch, count: Tensor, y: Tensor
    ) -> None:
        weight, bias = self._tensors[op]
        match op:
            case g.Embedding():
                indices = batch.positions if op.by_position else batch.token_ids
                _gather(weight, indices, values[op.residual] if op.residual else None, y)
            case g.Select():
                _gather(values[op.x], batch.logit_indices, None, y)
            case g.Angles():
                size = len(op.frequencies)
                arguments = batch.positions, weight, y, float(op.scale), size, padded(size)
                launch(rows.angles, (len(y),), *arguments, num_warps=2)
            case g.Norm():
                x, parts = values[op.x], op.width // op.size
                tile = padded(parts), padded(op.size)
                launch(
                    rows.norm,
                    (len(y),),
                    *(x, weight, bias, y, x.stride(0), float(op.epsilon), parts, op.size, *tile),
                    num_warps=min(16, max(1, tile[0] * tile[1] // 512)),
                )
            case g.Linear():
                residual = values[op.residual] if op.residual else None
                self._linear(op, values[op.x], residual, count, y)

    def _linear(
        self, op: g.Linear, x: Tensor, residual: Tensor | None, count: Tensor, y: Tensor
    ) -> None:
        inputs, is_gated = op.x.width, op.activation == "swiglu"
        bucket = min(padded(len(y)), self._most_tokens)
        tile = tiles.linear_tile(bucket, op.width, is_gated, self._dtype, self._chip)
        token_tiles = -(-len(y) // tile.tokens)
        neighbours = min(token_tiles, NEIGHBOURS)
        launch(
            linear,
            (neighbours, -(-op.width // tile.outputs), -(-token_tiles // neighbours)),
            *(x, *self._tensors[op], residual, y, count, inputs, op.width, x.stride(0)),
            *(y.stride(0), op.activation, tile.tokens, tile.outputs, tile.inputs),
            inputs % tile.inputs != 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=self._dtype == torch.float32,
        )


def _gather(table: Tensor, indices: Tensor, residual: Tensor | None, y: Tensor) -> None:
    count, width = y.shape
    grid = count, -(-width // GATHER_TILE)
    launch(rows.gather, grid, table, indices, residual, y, width, table.stride(0), GATHER_TILE)


def _operands(graph: g.Graph) -> set[g.Op]:
    """The results that only products read, and that are therefore stored as they take them."""
    others = set(graph.outputs)
    for op in reversed(graph.ops):
        rotaries = [each for each in op.inputs if isinstance(each, g.Rotary)]
        is_fused = isinstance(op, g.Attention) and rotaries == [op.query, op.key]
        assert is_fused or not rotaries, "RoPE is applied by attention, to both query and key"
        if isinstance(op, g.Linear):
            others.update([op.residual] if op.residual else [])
        elif op in others or not isinstance(op, g.Select):
            others.update(op.inputs)
    return set(graph.ops) - others
