"""The graph in plain torch, on any device. It specifies every operation, so it is never tuned."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from engine.modeling import graph as g
from engine.modeling.backends.base import Backend, LoadConfig, Model
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.hub import ModelFiles
from engine.modeling.kv_cache import AttentionLayer, KVCache
from engine.modeling.weights import Conflicts, Weight, open_weights, tensors_on


class ReferenceBackend(Backend):
    name = "reference"
    multiplies_in_torch = True

    def __init__(
        self,
        graph: g.Graph,
        load: LoadConfig,
        stated: torch.dtype | None,
        kv_cache_on: Callable[[Sequence[AttentionLayer], int, torch.dtype, torch.device], KVCache],
    ) -> None:
        self._graph, self._device, self._kv_cache_on = graph, load.device, kv_cache_on
        self._dtype, self._arithmetic = load.dtype_for(stated), load.arithmetic(stated)
        self.vocab_size, self.kv_shapes = graph.outputs[0].width, graph.kv_shapes
        self.weight_bytes = graph.parameters * self._arithmetic.itemsize

    def load(self, files: ModelFiles) -> tuple[Model, Conflicts]:
        weights, conflicts = open_weights(files.fetch_weights(), self._graph, self._dtype)
        interpreter = Interpreter(self._graph, weights, self._arithmetic, self._device)
        return lambda batch, cache: interpreter.run(batch, cache)[0], conflicts

    def kv_cache(self, blocks: int) -> KVCache:
        return self._kv_cache_on(
            self._graph.attention_layers, blocks, self._arithmetic, self._device
        )


class Interpreter:
    """Products and attention take their operands in `dtype`. All else is float32."""

    def __init__(
        self,
        graph: g.Graph,
        weights: Mapping[str, Weight],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._graph, self._tensors = graph, tensors_on(graph, weights, dtype, device)

    def run(self, batch: ForwardBatch, cache: KVCache, *inputs: Tensor) -> list[Tensor]:
        graph = self._graph
        values: dict[g.Op, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
        for op in graph.ops:
            values[op] = self._compute(op, values, batch, cache)
            for each in graph.dead_after[op]:
                del values[each]
        return [values[op] for op in graph.outputs]

    def _compute(
        self, op: g.Op, values: dict[g.Op, Tensor], batch: ForwardBatch, cache: KVCache
    ) -> Tensor:
        weight, bias = self._tensors[op]
        match op:
            case g.Embedding():
                y: Tensor = weight[batch.positions if op.by_position else batch.token_ids].float()
                return y + values[op.residual] if op.residual else y
            case g.Norm():
                x = values[op.x].unflatten(1, (-1, op.size))
                if op.is_layer_norm:
                    x = x - x.mean(2, keepdim=True)
                y = x * (x.square().mean(2, keepdim=True) + op.epsilon).rsqrt() * weight
                return (y + bias if op.is_layer_norm else y).flatten(1)
            case g.Linear():
                y = functional.linear(values[op.x].to(weight.dtype), weight, bias).float()
                if op.activation == "gelu_tanh":
                    y = functional.gelu(y, approximate="tanh")
                elif op.activation == "swiglu":
                    y = functional.silu(y[:, : op.width]) * y[:, op.width :]
                return y + values[op.residual] if op.residual else y
            case g.Columns():
                return values[op.x][:, op.start : op.start + op.width]
            case g.Angles():
                angles = batch.positions.float()[:, None] * weight
                return torch.cat([angles.cos(), angles.sin()], 1) * op.scale
            case g.Rotary():
                cos, sin = values[op.angles][:, None].chunk(2, 2)
                a, b = values[op.x].unflatten(1, (-1, op.angles.width)).chunk(2, 2)
                return torch.cat([a * cos - b * sin, b * cos + a * sin], 2).flatten(1)
            case g.Attention():
                _, key_size, value_size = op.state
                parts = (op.query, key_size), (op.key, key_size), (op.value, value_size)
                qkv = [values[part].unflatten(1, (-1, size)) for part, size in parts]
                return cache.attend(op.layer, batch, qkv, op.params).flatten(1).float()
            case g.Select():
                return values[op.x][batch.logit_indices]
        return values[op]  # an input
