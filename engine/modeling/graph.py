"""A model as a graph of plain records. backends/reference.py specifies what each one computes.

An operation stands for its result: float32, of [tokens, width]. It names its weights as the
checkpoint does, so a graph needs nothing but the config. A backend may overwrite a `residual` and
what `Rotary` turns, so no later operation may read those.
"""

import graphlib
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.errors import InputError
from engine.modeling.kv_cache import AttentionLayer, AttentionParams, KVShape


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]  # a matrix has a row for each output
    is_transposed: bool = False  # in the checkpoint


class Op:
    width: int

    @property
    def inputs(self) -> list["Op"]:
        return [each for each in vars(self).values() if isinstance(each, Op)]

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return {}


@dataclass(eq=False, repr=False)
class Input(Op):
    """A tensor that the caller passes."""

    width: int


@dataclass(eq=False, repr=False)
class Embedding(Op):
    name: str
    rows: int
    width: int
    by_position: bool = False  # and not by token id
    residual: Op | None = None  # is added to the result

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return {f"{self.name}.weight": WeightSpec((self.rows, self.width))}


@dataclass(eq=False, repr=False)
class Norm(Op):
    """An RMS norm or a layer norm, of each `size` numbers of a row."""

    x: Op
    name: str
    size: int
    epsilon: float
    is_layer_norm: bool = False
    has_outliers: bool = False  # a few gains are huge, which int8 must allow for

    def __post_init__(self) -> None:
        self.width = self.x.width

    @property
    def weights(self) -> dict[str, WeightSpec]:
        kinds = ("weight", "bias") if self.is_layer_norm else ("weight",)
        return {f"{self.name}.{kind}": WeightSpec((self.size,)) for kind in kinds}


@dataclass(eq=False, repr=False)
class Linear(Op):
    """One or more projections of x, side by side. swiglu is silu(first half) * second half."""

    x: Op
    projections: dict[str, int]  # each one's name, to its outputs
    has_bias: bool = False
    activation: Literal["gelu_tanh", "swiglu"] | None = None
    residual: Op | None = None  # is added to the result
    is_transposed: bool = False

    def __post_init__(self) -> None:
        self.width = sum(self.projections.values()) // (2 if self.activation == "swiglu" else 1)

    @property
    def weights(self) -> dict[str, WeightSpec]:
        specs = {}
        for name, outputs in self.projections.items():
            specs[f"{name}.weight"] = WeightSpec((outputs, self.x.width), self.is_transposed)
            if self.has_bias:
                specs[f"{name}.bias"] = WeightSpec((outputs,))
        return specs


@dataclass(eq=False, repr=False)
class Columns(Op):
    x: Op
    start: int
    width: int


def split(x: Op, *widths: int) -> list[Op]:
    return [Columns(x, sum(widths[:at]), width) for at, width in enumerate(widths)]


@dataclass(eq=False, repr=False)
class Angles(Op):
    """The cosines and then the sines of position * frequency, times `scale`."""

    frequencies: list[float]
    scale: float

    def __post_init__(self) -> None:
        self.width = 2 * len(self.frequencies)


@dataclass(eq=False, repr=False)
class Rotary(Op):
    """RoPE of each head of x. A number of its first half pairs with the same one of its second."""

    x: Op
    angles: Angles

    def __post_init__(self) -> None:
        if self.x.width % self.angles.width:
            raise InputError("its heads are not as wide as its rotary embedding")
        self.width = self.x.width


@dataclass(eq=False, repr=False)
class Attention(Op):
    """Causal attention. `state` is what the layer keeps in the KV cache."""

    query: Op
    key: Op
    value: Op
    layer: int
    kv_heads: int
    params: AttentionParams

    def __post_init__(self) -> None:
        heads = self.kv_heads
        if self.query.width % self.key.width:
            raise InputError(f"its attention heads do not share its {heads} key heads evenly")
        self.state = KVShape(heads, self.key.width // heads, self.value.width // heads)
        self.width = self.query.width // self.key.width * self.value.width

    @property
    def as_layer(self) -> AttentionLayer:
        return AttentionLayer(self.state, self.query.width // self.key.width, self.params)


@dataclass(eq=False, repr=False)
class Select(Op):
    """Only the rows of the tokens that get logits. A model's head must come after one."""

    x: Op

    def __post_init__(self) -> None:
        self.width = self.x.width


@dataclass(eq=False, repr=False)
class Graph:
    """A model's outputs are its logits, and its hidden states before the last norm."""

    outputs: list[Op]
    inputs: list[Input] = field(default_factory=list)
    tied: tuple[str, str] | None = None  # the embedding's weight and the head's, if they are one
    prefix: str = ""  # of the weights' names, which a checkpoint with no head leaves out

    def __post_init__(self) -> None:
        needs, waiting = dict[Op, list[Op]](), list(self.outputs)
        while waiting:
            if (op := waiting.pop()) not in needs:
                needs[op] = op.inputs
                waiting += op.inputs
        self.ops = list(graphlib.TopologicalSorter(needs).static_order())
        self.dead_after: dict[Op, list[Op]] = {op: [] for op in self.ops}  # results read no more
        for each, last_reader in {each: op for op in self.ops for each in op.inputs}.items():
            if each not in (*self.inputs, *self.outputs):
                self.dead_after[last_reader].append(each)
        self.selected: set[Op] = set()  # these have rows only for the tokens that get logits
        for op in self.ops:
            if isinstance(op, Select) or self.selected.intersection(op.inputs):
                self.selected.add(op)
        self.weights = {name: spec for op in self.ops for name, spec in op.weights.items()}
        layers = {op.layer: op.as_layer for op in self.ops if isinstance(op, Attention)}
        self.attention_layers = [layers[layer] for layer in sorted(layers)]
        self.kv_shapes = [layer.shape for layer in self.attention_layers]

    @property
    def parameters(self) -> int:
        shared = self.tied and self.tied[1]
        return sum(math.prod(spec.shape) for name, spec in self.weights.items() if name != shared)
