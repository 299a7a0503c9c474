"""The KV cache of the CPU kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.memory import CacheMemory
from engine.modeling.backends.cpu.program import Program
from engine.modeling.cache_spec import AttentionParams, CacheSize, CacheSpec
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import hidden_states_for
from engine.system.pages import Arena


class CpuKVCache:
    def __init__(self, spec: CacheSpec, size: CacheSize, dtype: torch.dtype) -> None:
        self._layers, self.memory = spec.layers, CacheMemory(spec, size, dtype)
        self.state = self.memory.state
        self.hidden_states = hidden_states_for(spec, size, dtype, torch.device("cpu"))
        self._programs: dict[tuple[int, int, AttentionParams], Program] = {}

    def attend(
        self,
        layer: int,
        batch: ForwardBatch,
        qkv: Sequence[Tensor],
        params: AttentionParams,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """For the `transformers` backend. A whole model's program attends by itself."""
        assert sinks is None
        tokens, heads, _ = qkv[0].shape
        if (program := self._programs.get((layer, heads, params))) is None:
            query, key, value = inputs = [ops.Input(each[0].numel()) for each in qkv]
            op = ops.Attention(query, key, value, layer, self._layers[layer].shape, params)
            program = Program(Graph([op], inputs), Packer({}, {}, Arena()), self._layers)
            self._programs[layer, heads, params] = program
        return program.run(batch, self.memory, *qkv)[0].view(tokens, heads, -1)

    def copy_block(self, source: int, target: int) -> None:
        for blocks in (self.memory.blocks, self.memory.window_blocks):
            blocks[target] = blocks[source]
