"""A model as a graph of the records in ops.py."""

import functools
import graphlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import NamedTuple

from engine.modeling import ops
from engine.modeling.cache_spec import CacheSpec, StateShape
from engine.modeling.ops import Op

# These read a token's id, its position or earlier tokens.
_NEED_EVERY_TOKEN = ops.Embedding, ops.Angles, ops.Attention, ops.Convolution, ops.DeltaRule


class Part(NamedTuple):
    """A weight that lies within another: whole.view(shape)[at], transposed if that says so."""

    whole: str
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]
    at: tuple[int | slice | EllipsisType, ...]
    is_transposed: bool = False


class StatePlace(NamedTuple):
    """Where an operation's share of a sequence's recurrent state starts."""

    matrices: int
    inputs: int


@dataclass(eq=False, repr=False)
class Graph:
    """A model's outputs are its logits, and its hidden states before the last norm."""

    outputs: list[Op]
    inputs: list[ops.Input] = field(default_factory=list)
    tied: tuple[str, str] | None = None  # the embedding's weight and the head's, if they are one
    prefix: str = ""  # of the weights' names, which a checkpoint with no head leaves out
    parts: dict[str, Part] = field(default_factory=dict)  # where a weight is, if not stored alone
    unused: tuple[str, ...] = ()  # modules that checkpoints store, and the model never runs

    def __post_init__(self) -> None:
        self.ops = in_order(self.outputs)
        self.dead_after: dict[Op, list[Op]] = {op: [] for op in self.ops}  # results read no more
        for each, last_reader in {each: op for op in self.ops for each in op.inputs}.items():
            if each not in (*self.inputs, *self.outputs):
                self.dead_after[last_reader].append(each)
        self.selected: set[Op] = set()  # these have rows only for the tokens that get logits
        for op in self.ops:
            if isinstance(op, ops.Select) or self.selected.intersection(op.inputs):
                self.selected.add(op)
        self.weights = {name: spec for op in self.ops for name, spec in op.weights.items()}

        layers = {x.layer: x.as_layer for x in self.ops if isinstance(x, ops.Attention) and x.key}
        self.state_places: dict[Op, StatePlace] = {}
        state = StateShape()
        for op in self.ops:
            if isinstance(op, ops.Convolution | ops.DeltaRule):
                self.state_places[op] = StatePlace(state.matrix_numbers, state.input_width)
                state = state.beside(op.state)
        self.cache_spec = CacheSpec([layers[layer] for layer in sorted(layers)], state)

    @property
    def parameters(self) -> int:
        shared = self.tied and self.tied[1]
        return sum(math.prod(spec.shape) for name, spec in self.weights.items() if name != shared)


def in_order(outputs: Iterable[Op]) -> list[Op]:
    """These and all that they need, each after its inputs."""
    needs, waiting = dict[Op, list[Op]](), list(outputs)
    while waiting:
        if (op := waiting.pop()) not in needs:
            needs[op] = op.inputs
            waiting += op.inputs
    return list(graphlib.TopologicalSorter(needs).static_order())


def selecting(*outputs: Op) -> list[Op]:
    """Puts in a Select wherever the other tokens have done all that later tokens need of them."""
    everything = in_order(outputs)
    whole = {*in_order(op for op in everything if isinstance(op, _NEED_EVERY_TOKEN))}
    selected = functools.cache(lambda op: ops.Select(op) if op in whole else op)
    for op in everything:
        if op not in whole:
            vars(op).update({key: selected(x) for key, x in vars(op).items() if isinstance(x, Op)})
    return [*map(selected, outputs)]


def for_draft_head(graph: Graph) -> Graph:
    """Makes its second output every token's hidden state, after the last norm. This spends it."""
    for op in graph.ops:
        vars(op).update({key: x.x for key, x in vars(op).items() if isinstance(x, ops.Select)})
    logits = graph.outputs[0]
    assert isinstance(logits, ops.Linear)
    return replace(graph, outputs=[replace(logits, x=ops.Select(logits.x)), logits.x])
