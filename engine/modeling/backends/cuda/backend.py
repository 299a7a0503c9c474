"""The `cuda` backend: a forward pass is one replay of a CUDA graph, and is batch-invariant."""

import copy

import torch

from engine.modeling.backends.base import Backend, LoadConfig, Model, Source
from engine.modeling.backends.cuda.distinct import standing_alone
from engine.modeling.backends.cuda.first_use import why_untrusted
from engine.modeling.backends.cuda.graphs import GraphRunner, buckets
from engine.modeling.backends.cuda.kv_cache import TritonKVCache
from engine.modeling.backends.cuda.logprobs import logprob_table
from engine.modeling.backends.cuda.program import Program
from engine.modeling.backends.tensors import Held
from engine.modeling.cache_spec import CacheSize
from engine.modeling.draft_head import DraftHead, ModelWithHead
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import KVCache
from engine.modeling.logprobs import LogprobTable
from engine.modeling.weights.loader import Conflicts, open_weights
from engine.modeling.weights.lora import Adapter
from engine.system.native import UnavailableError


class CudaBackend(Backend):
    name = "cuda"
    multiplies_in_torch = False
    is_batch_invariant = True
    _head: DraftHead | None = None

    def __init__(self, graph: Graph, load: LoadConfig, dtype: torch.dtype, context: int) -> None:
        self._graph, self._load, self._dtype, self._context = graph, load, dtype, context
        self.vocab_size, self.cache_spec = graph.outputs[0].width, graph.cache_spec
        self.weight_bytes = graph.parameters * dtype.itemsize

    def with_head(self, head: DraftHead) -> Backend:
        alone = standing_alone(head.graph)
        if fault := why_untrusted(alone, self._load, self._dtype, self._context):
            raise UnavailableError(f"the draft head cannot run, since {fault}")
        both = copy.copy(self)
        both._graph, both._head, both.cache_spec = head.target, head, head.cache_spec
        both.weight_bytes += sum(head.own_sizes.values()) * self._dtype.itemsize
        return both

    def load(self, files: Source, adapter: Adapter | None) -> tuple[Model, Conflicts]:
        weights, conflicts = open_weights(files.fetch_weights(), self._graph, self._dtype, adapter)
        how = self._dtype, self._load.device, buckets(self._load.step_size)[-1], Held()
        program = Program(self._graph, weights, *how)
        if head := self._head:
            self._of_head = Program(head.graph, weights | head.fetch_weights(), *how)
        return program, conflicts

    def kv_cache(self, size: CacheSize) -> KVCache:
        return TritonKVCache(self.cache_spec, size, self._dtype, self._load.device)

    def start(self, model: Model, cache: KVCache, vocab_size: int) -> tuple[Model, LogprobTable]:
        assert isinstance(model, Program) and isinstance(cache, TritonKVCache)
        first = torch.zeros(1, dtype=torch.int64, device=model.device)
        logprob_table(model.logits(1).zero_()[:, :vocab_size], first, first, 1)
        how = cache, self._load.step_size, self._context
        if not self._head:
            return GraphRunner(model, *how), logprob_table
        logits = model.logits(buckets(self._load.step_size)[-1])
        runners = (GraphRunner(each, *how, logits) for each in (model, self._of_head))
        return ModelWithHead(*(each.outputs for each in runners)), logprob_table
