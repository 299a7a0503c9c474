"""A draft head: a few layers that draft from the target's hidden states, and work in its cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.cache_spec import CacheSpec
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import KVCache
from engine.modeling.weights.weight import Weight
from engine.sampling.packing import as_longs


@dataclass(frozen=True)
class Clusters:
    """A head that scores clusters of tokens drafts only from the best `top_k` of them."""

    of_token: Tensor
    top_k: int

    def mask(self, logits: Tensor, scores: Tensor) -> Tensor:
        best = scores.topk(self.top_k).indices
        penalties = torch.full_like(scores, -torch.inf).scatter_(1, best, 0)
        return logits.add_(penalties.index_select(1, self.of_token))


@dataclass(frozen=True, eq=False)
class DraftHead:
    """Its graph takes a hidden state for each token, and gives logits and the next hidden states.

    A weight or a layer of the cache that both graphs name is the target's.
    """

    target: Graph  # which gives every token's hidden state
    graph: Graph
    fetch_weights: Callable[[], dict[str, Weight]]  # its own
    quantization: str | None  # of its own weights
    rounds_lm_head: bool = False  # and of a copy of the target's LM head, which takes memory
    fetch_clusters: Callable[[torch.device], Clusters] | None = None

    @property
    def cache_spec(self) -> CacheSpec:
        """The target's, with the head's layers and the hidden states."""
        spec = self.target.cache_spec
        layers = [*spec.layers, *self.graph.cache_spec.layers]
        return CacheSpec(layers, spec.state, self.target.outputs[1].width)

    @property
    def own_sizes(self) -> dict[str, int]:
        """The numbers in each of its own weights."""
        specs = self.graph.weights.items()
        return {name: math.prod(x.shape) for name, x in specs if name not in self.target.weights}

    @property
    def share(self) -> float:
        """The weights that a token is multiplied by, as a part of the target's."""
        return _multiplied(self.graph) / _multiplied(self.target)


class Pass(Protocol):
    """Runs a graph, and returns its outputs."""

    def __call__(self, batch: ForwardBatch, cache: KVCache, /, *inputs: Tensor) -> list[Tensor]: ...


@dataclass(frozen=True)
class ModelWithHead:
    """A model that leaves each token's hidden state in the cache, for its head to read."""

    target: Pass
    head: Pass

    def __call__(self, batch: ForwardBatch, cache: KVCache) -> Tensor:
        logits, hidden = self.target(batch, cache)
        cache.hidden_states.index_copy_(0, batch.slot_mapping, hidden.to(cache.hidden_states.dtype))
        return logits

    def draft(
        self, batch: ForwardBatch, cache: KVCache, reads: Sequence[int], writes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """A pass of the head, on the hidden states in the slots that it `reads`.

        Each token that gets logits `writes` its own. Beside the logits, it returns whatever else
        the head gives after those hidden states.
        """
        states = cache.hidden_states
        slots, width = as_longs([*reads, *writes], states.device), states.shape[1]
        logits, hidden = self.head(
            batch, cache, states.index_select(0, slots[: len(reads)]).float()
        )
        states.index_copy_(0, slots[len(reads) :], hidden[:, :width].to(states.dtype))
        return logits, hidden[:, width:]


def _multiplied(graph: Graph) -> float:
    count = 0.0
    for op in graph.ops:
        if isinstance(op, ops.Linear):
            count += op.x.width * sum(op.projections.values())
        elif isinstance(op, ops.Experts):
            count += op.top_k * 3 * op.inner * op.width
    return count
