"""A forward pass as one replay of a CUDA graph, which spares the host its hundreds of launches."""

import torch
from torch import Tensor

from engine.modeling.backends.cuda.kernels import launch
from engine.modeling.backends.cuda.kernels.batch import unpack
from engine.modeling.backends.cuda.kv_cache import TritonKVCache
from engine.modeling.backends.cuda.program import Program
from engine.modeling.backends.cuda.tiles import padded
from engine.modeling.forward_batch import ForwardBatch, StepSize, blocks_for
from engine.modeling.kv_cache import KVCache

UNPACK_TILE = 128


def buckets(size: StepSize) -> list[int]:
    """The tokens of each graph. Padding is cheap, since products skip it. Larger steps keep the
    GPU busy for longer than their launches take."""
    return [1 << power for power in range(padded(size.logit_rows).bit_length())]


class GraphRunner:
    """Once it is made, no batch compiles a kernel. A pass's outputs last until the next pass."""

    def __init__(
        self,
        program: Program,
        cache: TritonKVCache,
        size: StepSize,
        context: int,
        logits: Tensor | None = None,
    ) -> None:
        """A model and its draft head share their room for `logits`, and give hidden states too."""
        self.program, self._cache, self._sequences = program, cache, size.sequences
        most, device = buckets(size)[-1], program.device
        # All that a graph reads or leaves behind lies here, or in the weights and the cache.
        tables = size.sequences * min(blocks_for(context), cache.size.blocks)
        room = 4 + 11 * most + (2 if cache.size.window_blocks else 1) * tables
        self._packed = torch.zeros(room, dtype=torch.int64, device=device)
        self._parts = self._packed.new_empty(
            9, 3 * (most + UNPACK_TILE - most % UNPACK_TILE)
        ).unbind()
        self._logits = program.logits(most) if logits is None else logits
        others = [] if logits is None else program.graph.outputs[1:]
        self._others = {op: self._logits.new_empty(most, op.width) for op in others}
        self._inputs = [self._logits.new_zeros(most, op.width) for op in program.graph.inputs]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        with torch.cuda.device(device):
            self._capture(buckets(size))

    def __call__(self, batch: ForwardBatch, cache: KVCache) -> Tensor:
        return self.outputs(batch, cache)[0]

    def outputs(self, batch: ForwardBatch, cache: KVCache, *inputs: Tensor) -> list[Tensor]:
        assert cache is self._cache
        tokens, rows = len(batch.token_ids), len(batch.logit_indices)
        if (graph := self._graphs.get(padded(tokens))) is None:
            return self.program.outputs(batch, cache, *inputs)
        self._packed[: len(batch.packed)].copy_(batch.packed)
        for room, given in zip(self._inputs, inputs, strict=True):
            room[:tokens].copy_(given)
        graph.replay()
        selected = self.program.graph.selected
        others = (x[: rows if op in selected else tokens] for op, x in self._others.items())
        return [self._logits[:rows], *others]

    def _capture(self, sizes: list[int]) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for tokens in reversed(sizes):  # the smaller ones then fit in the largest one's memory
            self._run_padded(tokens)  # on no tokens, to compile the kernels
            graph = self._graphs[tokens] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._run_padded(tokens)

    def _run_padded(self, tokens: int) -> None:
        ids, positions, slots, starts, indices, tables, *windows, spans = self._parts
        cache, packed, chunks = self._cache, self._packed, min(tokens, self._sequences)
        has_windows, has_state = (
            cache.size.window_blocks > 0,
            self.program.graph.cache_spec.has_state,
        )
        optional = *(x if has_windows else None for x in windows), spans if has_state else None
        launch(
            unpack, (tokens // UNPACK_TILE + 1,), packed, *self._parts[:6], *optional, UNPACK_TILE
        )
        batch = ForwardBatch(
            *((), packed, packed[:3], ids[:tokens], positions[:tokens], slots[:tokens]),
            *(starts[: chunks + 1], indices[:tokens], tables[:chunks]),
            *(windows[0][: tokens * has_windows], windows[1][: chunks * has_windows]),
            *(spans[: 3 * chunks * has_state], packed),
        )
        rooms = [each[:tokens] for each in (self._logits, *self._others.values())]
        self.program.run(batch, cache, rooms, [each[:tokens] for each in self._inputs])
