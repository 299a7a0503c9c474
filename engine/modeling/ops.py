"""The operations of a model, as plain records. backends/reference.py specifies each one.

An operation stands for its result: float32, of [tokens, width]. It names its weights as the
checkpoint does, so a graph needs nothing but the config. A `residual` is added to the result last.
A backend may overwrite that, and what `Rotary` turns, so no later operation may read those.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from engine.errors import InputError
from engine.modeling.cache_spec import AttentionLayer, AttentionParams, KVShape, StateShape

# Each takes a gate from the first half of its inputs, and a value from the second.
Gated = Literal["swiglu", "geglu", "clamped_swiglu"]
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702  # of clamped_swiglu, which is gpt-oss's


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


class RowOp(Op):
    """Its result is as wide as x."""

    x: Op

    def __post_init__(self) -> None:
        self.width = self.x.width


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
    scale: float = 1
    residual: Op | None = None

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return {f"{self.name}.weight": WeightSpec((self.rows, self.width))}


@dataclass(eq=False, repr=False)
class Norm(RowOp):
    """An RMS norm of each `size` numbers of a row, or with a `shift` a layer norm.

    Its gains are (offset + the weight that `gain` names) * scale, or with no such weight, `scale`.
    """

    x: Op
    gain: str | None
    size: int
    epsilon: float
    shift: str | None = None
    offset: float = 0
    scale: float = 1
    residual: Op | None = None
    has_outliers: bool = False  # a few gains are huge, which int8 must allow for

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return {name: WeightSpec((self.size,)) for name in (self.gain, self.shift) if name}


@dataclass(eq=False, repr=False)
class Linear(Op):
    """One or more projections of x, side by side; then the activation, the scale and the cap."""

    x: Op
    projections: dict[str, int]  # each one's name, to its outputs
    has_bias: bool = False
    activation: Gated | Literal["gelu_tanh"] | None = None
    scale: float = 1
    softcap: float | None = None
    residual: Op | None = None
    is_transposed: bool = False
    may_quantize: bool = True

    def __post_init__(self) -> None:
        self.is_gated = self.activation not in (None, "gelu_tanh")
        self.width = sum(self.projections.values()) // (1 + self.is_gated)

    @property
    def weights(self) -> dict[str, WeightSpec]:
        specs = {}
        for name, outputs in self.projections.items():
            specs[f"{name}.weight"] = WeightSpec((outputs, self.x.width), self.is_transposed)
            if self.has_bias:
                specs[f"{name}.bias"] = WeightSpec((outputs,))
        return specs


@dataclass(eq=False, repr=False)
class Experts(RowOp):
    """A mixture of gated MLPs. Each token takes the `top_k` with the highest scores, ties to the
    lower index. Their weights are the scores' softmax, times any `scales` of the experts."""

    x: Op
    scores: Op
    name: str
    inner: int
    top_k: int
    activation: Gated = "swiglu"
    has_bias: bool = False
    renormalizes: bool = True  # the softmax is over the chosen alone
    scales: str | None = None
    residual: Op | None = None

    def __post_init__(self) -> None:
        self.width, self.count = self.x.width, self.scores.width
        if not 0 < self.top_k <= self.count:
            raise InputError(f"it chooses {self.top_k} of its {self.count} experts")

    def expert(self, number: int) -> tuple[Linear, Linear]:
        at = f"{self.name}.{number}"
        gate_up = {f"{at}.gate_proj": self.inner, f"{at}.up_proj": self.inner}
        gated = Linear(Input(self.width), gate_up, self.has_bias, self.activation)
        return gated, Linear(gated, {f"{at}.down_proj": self.width}, self.has_bias)

    @property
    def weights(self) -> dict[str, WeightSpec]:
        specs = {self.scales: WeightSpec((self.count,))} if self.scales else {}
        for number in range(self.count):
            for linear in self.expert(number):
                specs |= linear.weights
        return specs


@dataclass(eq=False, repr=False)
class Multiply(RowOp):
    """x times the activation of `gate`, which is as wide as x or has one number."""

    x: Op
    gate: Op
    activation: Literal["silu", "sigmoid"] | None = None
    residual: Op | None = None


@dataclass(eq=False, repr=False)
class Scale(RowOp):
    """x times a weight of one number."""

    x: Op
    name: str

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return {self.name: WeightSpec((1,))}


@dataclass(eq=False, repr=False)
class Columns(Op):
    x: Op
    start: int
    width: int


def split(x: Op, *widths: int) -> list[Op]:
    return [Columns(x, sum(widths[:at]), width) for at, width in enumerate(widths)]


@dataclass(eq=False, repr=False)
class Select(RowOp):
    """Only the rows of the tokens that get logits."""

    x: Op


@dataclass(eq=False, repr=False)
class Angles(Op):
    """The cosines and then the sines of position * frequency.

    Both are times scale * (1 + growth * log(1 + position // period)). Here a position is the
    token's plus `offset`.
    """

    frequencies: list[float]
    scale: float
    growth: float = 0
    period: int = 1
    offset: int = 0

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"its original_max_position_embeddings is {self.period}")
        self.width = 2 * len(self.frequencies)


@dataclass(eq=False, repr=False)
class Rotary(Op):
    """RoPE of the first numbers of each head, as many as `angles` is wide.

    A number of their first half pairs with the same one of their second.
    """

    x: Op
    angles: Angles
    head_size: int

    def __post_init__(self) -> None:
        if self.angles.width > self.head_size:
            raise InputError("its heads are not as wide as its rotary embedding")
        self.width = self.x.width


@dataclass(eq=False, repr=False)
class Attention(Op):
    """Causal attention over the KV cache's `layer`, where it first stores its key and value.

    With none of its own, it reads those that the attention it `shares` has stored, or else another
    graph. `sinks` names a score for each head, which joins the softmax and has no value.
    """

    query: Op
    key: Op | None
    value: Op | None
    layer: int
    shape: KVShape
    params: AttentionParams
    sinks: str | None = None
    shares: "Attention | None" = None

    def __post_init__(self) -> None:
        kv_heads, key_size, value_size = self.shape
        self.heads = self.query.width // key_size
        if self.heads % kv_heads:
            raise InputError(f"its attention heads do not share its {kv_heads} key heads evenly")
        if (window := self.params.window) is not None and window < 1:
            raise InputError(f"its sliding_window is {window}")
        self.width = self.heads * value_size

    @property
    def as_layer(self) -> AttentionLayer:
        group = self.heads // self.shape.heads
        return AttentionLayer(self.shape, group, self.params, bool(self.sinks))

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return {self.sinks: WeightSpec((self.heads,))} if self.sinks else {}


@dataclass(eq=False, repr=False)
class Convolution(Op):
    """A causal convolution of each column, over the last `size` tokens."""

    x: Op
    name: str
    size: int
    has_bias: bool = False
    activation: Literal["silu"] | None = None

    def __post_init__(self) -> None:
        self.width = self.x.width
        self.state = StateShape(0, self.width, self.size - 1)

    @property
    def weights(self) -> dict[str, WeightSpec]:
        bias = {f"{self.name}.bias": WeightSpec((self.width,))} if self.has_bias else {}
        return {f"{self.name}.weight": WeightSpec((self.width, 1, self.size)), **bias}


@dataclass(eq=False, repr=False)
class DeltaRule(Op):
    """Gated DeltaNet's recurrence. Each value head has a matrix S of [key size, value size]:

        S *= exp(-exp(A_log) * softplus(a + dt_bias))
        S += outer(key, sigmoid(b) * (value - key @ S))
        result = query @ S

    `gates` has every value head's b, and then their a.
    """

    query: Op
    key: Op
    value: Op
    gates: Op
    name: str
    key_size: int

    def __post_init__(self) -> None:
        self.width, self.heads = self.value.width, self.gates.width // 2
        if self.heads % (key_heads := self.key.width // self.key_size):
            raise InputError(f"its value heads do not share its {key_heads} key heads evenly")
        kept = self.key.width + self.value.width + self.gates.width
        self.state = StateShape(self.key_size * self.width, kept)

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return {f"{self.name}.{each}": WeightSpec((self.heads,)) for each in ("A_log", "dt_bias")}
