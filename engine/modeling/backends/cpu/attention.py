"""Paged attention in float32 on a CPU, for the whole batch in one call."""

from collections.abc import Sequence

from torch import Tensor

from engine.modeling.attention import AttentionParams, KVShape
from engine.modeling.backends.cpu.kv_cache import Cache
from engine.modeling.backends.cpu.program import Program
from engine.modeling.forward_batch import ForwardBatch


class NativeAttention:
    """A lean network attends by itself, and takes only the cache."""

    def __init__(self, shapes: Sequence[KVShape], blocks: int) -> None:
        self.cache = Cache(shapes, blocks)
        self._programs: dict[tuple[int, int, AttentionParams], Program] = {}

    def __call__(
        self,
        layer: int,
        batch: ForwardBatch,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        tokens, heads, _ = query.shape
        if (program := self._programs.get((layer, heads, params))) is None:
            program = Program(self.cache.shapes[:layer])
            queries, keys, values = (program.given(x[0].numel()) for x in (query, key, value))
            program.finish(program.attend(queries, keys, values, key.shape[1], params))
            self._programs[layer, heads, params] = program
        mixed = program.run(query, key, value, batch=batch, cache=self.cache)
        return mixed.view(tokens, heads, -1)
