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
    """Once it is made, no batch compiles a kernel. A pass's logits last until the next pass."""

    def __init__(self, program: Program, cache: TritonKVCache, size: StepSize, context: int):
        self.program, self._cache = program, cache
        most, device = buckets(size)[-1], program.device
        # All that a graph reads or leaves behind lies here, or in the weights and the cache.
        room = 4 + 6 * most + size.sequences * blocks_for(min(context, len(cache.keys[0])))
        self._packed = torch.zeros(room, dtype=torch.int64, device=device)
        self._parts = self._packed.new_empty(6, most + UNPACK_TILE - most % UNPACK_TILE).unbind()
        self._logits = program.logits(most)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        with torch.cuda.device(device):
            self._capture(buckets(size))

    def __call__(self, batch: ForwardBatch, cache: KVCache) -> Tensor:
        assert cache is self._cache
        if (graph := self._graphs.get(padded(len(batch.token_ids)))) is None:
            return self.program(batch, cache)
        self._packed[: len(batch.packed)].copy_(batch.packed)
        graph.replay()
        return self._logits[: len(batch.logit_indices)]

    def _capture(self, sizes: list[int]) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for tokens in reversed(sizes):  # the smaller ones then fit in the largest one's memory
            self._run_padded(tokens)  # on no tokens, to compile the kernels
            graph = self._graphs[tokens] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._run_padded(tokens)

    def _run_padded(self, tokens: int) -> None:
        launch(unpack, (tokens // UNPACK_TILE + 1,), self._packed, *self._parts, UNPACK_TILE)
        ids, positions, slots, starts, indices, tables = self._parts
        batch = ForwardBatch(
            *((), self._packed, self._packed[:3], ids[:tokens], positions[:tokens], slots[:tokens]),
            *(starts[: tokens + 1], indices[:tokens], tables[:tokens], self._packed),
        )
        self.program.run(batch, self._cache, self._logits[:tokens])
