"""The graph in plain torch, on any device. It specifies every operation, so it is never tuned."""

import copy
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from engine.modeling import ops
from engine.modeling.backends.base import Backend, LoadConfig, Model, Source
from engine.modeling.backends.tensors import Held, tensors_on
from engine.modeling.cache_spec import CacheSize, CacheSpec
from engine.modeling.draft_head import DraftHead, ModelWithHead
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import KVCache
from engine.modeling.recurrent_state import with_earlier_inputs
from engine.modeling.weights.loader import Conflicts, open_weights
from engine.modeling.weights.lora import Adapter
from engine.modeling.weights.weight import Weight


class ReferenceBackend(Backend):
    name = "reference"
    multiplies_in_torch = True
    _head: DraftHead | None = None

    def __init__(
        self,
        graph: Graph,
        load: LoadConfig,
        stated: torch.dtype | None,
        kv_cache_on: Callable[
            [CacheSpec, CacheSize, torch.dtype, torch.device, torch.dtype], KVCache
        ],
    ) -> None:
        self._graph, self._device, self._kv_cache_on = graph, load.device, kv_cache_on
        self._dtype, self._arithmetic = load.dtype_for(stated), load.arithmetic(stated)
        self._cache_dtype = load.cache_dtype_for(stated)
        self.vocab_size, self.cache_spec = graph.outputs[0].width, graph.cache_spec
        self.weight_bytes = graph.parameters * self._arithmetic.itemsize

    def with_head(self, head: DraftHead) -> Backend:
        both = copy.copy(self)
        both._graph, both._head, both.cache_spec = head.target, head, head.cache_spec
        both.weight_bytes += sum(head.own_sizes.values()) * self._arithmetic.itemsize
        return both

    def load(self, files: Source, adapter: Adapter | None) -> tuple[Model, Conflicts]:
        weights, conflicts = open_weights(files.fetch_weights(), self._graph, self._dtype, adapter)
        how = self._arithmetic, self._device, Held()
        interpreter = Interpreter(self._graph, weights, *how)
        if head := self._head:
            of_head = Interpreter(head.graph, weights | head.fetch_weights(), *how)
            return ModelWithHead(interpreter.run, of_head.run), conflicts
        return lambda batch, cache: interpreter.run(batch, cache)[0], conflicts

    def kv_cache(self, size: CacheSize) -> KVCache:
        return self._kv_cache_on(
            self.cache_spec, size, self._cache_dtype, self._device, self._arithmetic
        )


class Interpreter:
    """Products and attention take their operands in `dtype`. All else is float32."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Weight],
        dtype: torch.dtype,
        device: torch.device,
        held: Held | None = None,
    ) -> None:
        self._graph, self._tensors = graph, tensors_on(graph, weights, dtype, device, held)

    def run(self, batch: ForwardBatch, cache: KVCache, *inputs: Tensor) -> list[Tensor]:
        graph = self._graph
        values: dict[ops.Op, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
        for op in graph.ops:
            values[op] = self._compute(op, values, batch, cache)
            if residual := getattr(op, "residual", None):
                values[op] = values[op] + values[residual]
            for each in graph.dead_after[op]:
                del values[each]
        return [values[op] for op in graph.outputs]

    def _compute(
        self, op: ops.Op, values: dict[ops.Op, Tensor], batch: ForwardBatch, cache: KVCache
    ) -> Tensor:
        weight, bias = cast(list[Tensor], self._tensors[op][:2])  # or None, where it has none
        match op:
            case ops.Embedding():
                ids = batch.positions if op.by_position else batch.token_ids
                return weight[ids].float() * op.scale
            case ops.Norm():
                x: Tensor = values[op.x].unflatten(1, (-1, op.size))
                if op.shift:
                    x = x - x.mean(2, keepdim=True)
                y = x * (x.square().mean(2, keepdim=True) + op.epsilon).rsqrt() * weight
                return (y + bias if op.shift else y).flatten(1)
            case ops.Linear():
                y = _activated(_linear(values[op.x], weight, bias), op.activation) * op.scale
                return op.softcap * torch.tanh(y / op.softcap) if op.softcap else y
            case ops.Experts():
                return self._experts(op, values[op.x], values[op.scores])
            case ops.Multiply():
                return values[op.x] * _activated(values[op.gate], op.activation)
            case ops.Scale():
                return values[op.x] * weight
            case ops.Columns():
                return values[op.x][:, op.start : op.start + op.width]
            case ops.Select():
                return values[op.x][batch.logit_indices]
            case ops.Angles():
                positions = batch.positions + op.offset
                angles = positions.float()[:, None] * weight
                growth = 1 + op.growth * (1 + positions // op.period).float().log()
                return torch.cat([angles.cos(), angles.sin()], 1) * (op.scale * growth[:, None])
            case ops.Rotary():
                cos, sin = values[op.angles][:, None].chunk(2, 2)
                heads = values[op.x].unflatten(1, (-1, op.head_size))
                a, b, rest = heads.tensor_split([op.angles.width // 2, op.angles.width], 2)
                return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2).flatten(1)
            case ops.Attention():
                _, key_size, value_size = op.shape
                parts = (op.query, key_size), (op.key, key_size), (op.value, value_size)
                qkv = [values[part].unflatten(1, (-1, size)) for part, size in parts if part]
                return cache.attend(op.layer, batch, qkv, op.params, bias).flatten(1).float()
            case ops.Convolution():
                y = self._convolution(op, values[op.x], batch, cache)
                return _activated(y + bias if op.has_bias else y, op.activation)
            case ops.DeltaRule():
                kept = torch.cat([values[op.key], values[op.value], values[op.gates]], 1)
                return self._delta_rule(op, values[op.query], kept, batch, cache)
        return values[op]  # an input

    def _experts(self, op: ops.Experts, x: Tensor, scores: Tensor) -> Tensor:
        gate_ups, gate_up_biases, downs, down_biases, scales = self._tensors[op]
        ranked, experts = scores.sort(dim=1, descending=True, stable=True)
        chosen = experts[:, : op.top_k]
        shares = (ranked[:, : op.top_k] if op.renormalizes else ranked).softmax(1)[:, : op.top_k]
        shares = shares * scales[chosen] if op.scales else shares
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            biases = (gate_up_biases[expert], down_biases[expert]) if op.has_bias else (None, None)
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            gated = _activated(_linear(x[rows], gate_ups[expert], biases[0]), op.activation)
            y[rows] += shares[rows, ranks, None] * _linear(gated, downs[expert], biases[1])
        return y

    def _convolution(
        self, op: ops.Convolution, x: Tensor, batch: ForwardBatch, cache: KVCache
    ) -> Tensor:
        taps, results = self._tensors[op][0], []
        for _, _, earlier, own in with_earlier_inputs(
            batch, x, self._rings(op, cache), op.size - 1
        ):
            padded = functional.pad(
                torch.cat([earlier, own]), (0, 0, op.size - 1 - len(earlier), 0)
            )
            results.append((padded.unfold(0, op.size, 1) * taps.T).sum(2))
        return torch.cat(results)

    def _delta_rule(
        self, op: ops.DeltaRule, queries: Tensor, kept: Tensor, batch: ForwardBatch, cache: KVCache
    ) -> Tensor:
        (rates, biases), results = self._tensors[op], list[Tensor]()
        first = self._graph.state_places[op].matrices
        slots = cache.state.matrices[:, first : first + op.state.matrix_numbers]
        slots = slots.unflatten(1, (op.heads, op.key_size, -1))

        def by_value_head(x: Tensor) -> Tensor:
            heads = x.view(-1, op.key_size, 1)
            return heads.repeat_interleave(op.heads // len(heads), 0)

        for span, start, earlier, own in with_earlier_inputs(batch, kept, self._rings(op, cache)):
            state = slots[span.slot] if span.since else torch.zeros_like(slots[0])
            for position, row in enumerate(torch.cat([earlier, own]), span.since):
                key, value, b, a = row.split([op.key.width, op.width, op.heads, op.heads])
                key, decay = by_value_head(key), (rates * functional.softplus(a + biases)).exp()
                state = state * decay[:, None, None]
                delta = b.sigmoid()[:, None] * (value.view(op.heads, -1) - (key * state).sum(1))
                state = state + key * delta[:, None]
                if position + 1 == span.settled:
                    slots[span.slot] = state
                if position >= start:
                    results.append((by_value_head(queries[len(results)]) * state).sum(1))
        return torch.stack(results).flatten(1)

    def _rings(self, op: ops.Convolution | ops.DeltaRule, cache: KVCache) -> Tensor:
        first = self._graph.state_places[op].inputs
        return cache.state.inputs[:, :, first : first + op.state.input_width]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = functional.linear(x.to(weight.dtype), weight, bias)
    return y.float()


def _activated(x: Tensor, activation: str | None) -> Tensor:
    gate, value = x.tensor_split(2, 1)
    match activation:
        case "silu":
            return functional.silu(x)
        case "sigmoid":
            return x.sigmoid()
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "swiglu":
            return functional.silu(gate) * value
        case "geglu":
            return functional.gelu(gate, approximate="tanh") * value
        case "clamped_swiglu":
            limit = ops.SWIGLU_LIMIT
            gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
            return gate * (ops.SWIGLU_ALPHA * gate).sigmoid() * (value + 1)
    return x
