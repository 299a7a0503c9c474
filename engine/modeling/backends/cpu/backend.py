"""The `cpu` backend: a forward pass is one call of the kernels, and is batch-invariant."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from engine.modeling.backends.base import Backend, LoadConfig, Model, Source
from engine.modeling.backends.cpu.abi import GGML_BITS
from engine.modeling.backends.cpu.formats import bytes_per_weight, format_of, roundings
from engine.modeling.backends.cpu.kv_cache import CpuKVCache
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.program import Program
from engine.modeling.cache_spec import CacheSize
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import KVCache
from engine.modeling.weights.loader import Conflicts, open_weights
from engine.modeling.weights.lora import Adapter
from engine.modeling.weights.weight import narrowed
from engine.system.pages import Arena


class CpuBackend(Backend):
    name = "cpu"
    multiplies_in_torch = False
    is_batch_invariant = True
    kept_types = frozenset(GGML_BITS)

    def __init__(
        self, graph: Graph, load: LoadConfig, stated: torch.dtype | None, types: Mapping[str, str]
    ) -> None:
        self._graph, self._dtype = graph, load.dtype_for(stated)
        self._roundings = roundings(graph.weights, load.quantization)
        self._cache_dtype = load.cache_dtype_for(stated)
        self.vocab_size, self.cache_spec = graph.outputs[0].width, graph.cache_spec
        encoding, self.weight_bytes = narrowed(stated, self._dtype), 0
        embedding, head = graph.tied or ("", "")
        for name, spec in graph.weights.items():
            stored_type = types.get(embedding if name == head else name)
            rounding = self._roundings.get(name) if len(spec.shape) == 2 else None
            each = bytes_per_weight(format_of(encoding, stored_type, rounding))
            self.weight_bytes += int(math.prod(spec.shape) * each) if name != embedding else 0

    def load(self, files: Source, adapter: Adapter | None) -> tuple[Model, Conflicts]:
        weights, conflicts = open_weights(files.fetch_weights(), self._graph, self._dtype, adapter)
        arena = Arena()
        program = Program(self._graph, Packer(weights, self._roundings, arena))
        self.weight_bytes = arena.used

        def forward(batch: ForwardBatch, cache: KVCache) -> Tensor:
            assert isinstance(cache, CpuKVCache)
            return program.run(batch, cache.memory)[0]

        return forward, conflicts

    def kv_cache(self, size: CacheSize) -> KVCache:
        return CpuKVCache(self.cache_spec, size, self._cache_dtype)
