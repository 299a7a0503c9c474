"""The `cpu` backend: a forward pass is one call of the kernels, and is batch-invariant."""

import copy
import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from engine.modeling.backends.base import Backend, LoadConfig, Model, Source
from engine.modeling.backends.cpu.abi import GGML_BITS
from engine.modeling.backends.cpu.formats import bytes_per_weight, format_of, roundings
from engine.modeling.backends.cpu.kv_cache import CpuKVCache
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.program import Program
from engine.modeling.cache_spec import CacheSize
from engine.modeling.draft_head import DraftHead, ModelWithHead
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
    _head: DraftHead | None = None

    def __init__(
        self, graph: Graph, load: LoadConfig, stated: torch.dtype | None, types: Mapping[str, str]
    ) -> None:
        self._graph, self._dtype = graph, load.dtype_for(stated)
        self._roundings = roundings(graph.weights, load.quantization)
        self._cache_dtype = load.cache_dtype_for(stated)
        self.vocab_size, self.cache_spec = graph.outputs[0].width, graph.cache_spec
        self._encoding, self.weight_bytes = narrowed(stated, self._dtype), 0
        embedding, head = graph.tied or ("", "")
        for name, spec in graph.weights.items():
            stored_type = types.get(embedding if name == head else name)
            rounding = self._roundings.get(name) if len(spec.shape) == 2 else None
            each = bytes_per_weight(format_of(self._encoding, stored_type, rounding))
            self.weight_bytes += int(math.prod(spec.shape) * each) if name != embedding else 0

    def with_head(self, head: DraftHead) -> Backend:
        both = copy.copy(self)
        both._graph, both._head, both.cache_spec = head.target, head, head.cache_spec
        each = bytes_per_weight(format_of(self._encoding, None, head.quantization))
        both.weight_bytes += int(sum(head.own_sizes.values()) * each)
        return both

    def load(self, files: Source, adapter: Adapter | None) -> tuple[Model, Conflicts]:
        weights, conflicts = open_weights(files.fetch_weights(), self._graph, self._dtype, adapter)
        packer = Packer(weights, self._roundings, arena := Arena())
        run = partial(_run, Program(self._graph, packer))

        def forward(batch: ForwardBatch, cache: KVCache) -> Tensor:
            return run(batch, cache)[0]

        model: Model = forward
        if head := self._head:
            rounded = [*head.own_sizes, *["lm_head.weight"] * head.rounds_lm_head]
            packer = packer.with_more(head.fetch_weights(), roundings(rounded, head.quantization))
            of_head = Program(head.graph, packer, self.cache_spec.layers)
            model = ModelWithHead(run, partial(_run, of_head))
        self.weight_bytes = arena.used
        return model, conflicts

    def kv_cache(self, size: CacheSize) -> KVCache:
        return CpuKVCache(self.cache_spec, size, self._cache_dtype)


def _run(program: Program, batch: ForwardBatch, cache: KVCache, *inputs: Tensor) -> list[Tensor]:
    assert isinstance(cache, CpuKVCache)
    return program.run(batch, cache.memory, *inputs)
