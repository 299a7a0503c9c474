"""The blocks that the definitions share. `at` is the name of a module, as in the checkpoint."""

import itertools
from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.rope import angles_of
from engine.modeling.cache_spec import AttentionParams, KVShape
from engine.modeling.graph import Graph, Part, selecting
from engine.modeling.ops import Op

SILU, GELU_TANH = ("silu", "swish"), ("gelu_new", "gelu_pytorch_tanh")


def setting(config: Any, name: str, default: Any = None) -> Any:
    """A stray key in a config.json counts for nothing, since its family's code never reads it."""
    return getattr(config, name) if hasattr(type(config), name) else default


def has_only_layers(config: Any, other_kind: str = "sliding_attention") -> bool:
    """Whether each layer is of full attention or of this kind."""
    return {*(setting(config, "layer_types") or ())} <= {"full_attention", other_kind}


class Decoder:
    def __init__(
        self, config: Any, epsilon: float, norm_offset: float = 0, first_cache_layer: int = 0
    ) -> None:
        self.config, self.hidden = config, config.hidden_size
        self.layers = [(n, f"model.layers.{n}") for n in range(config.num_hidden_layers)]
        self.parts: dict[str, Part] = {}
        self._epsilon, self._norm_offset = epsilon, norm_offset
        self._angles: dict[str, ops.Angles] = {}
        self._cache_layers = itertools.count(first_cache_layer)

    def embedding(self, scale: float = 1) -> Op:
        return ops.Embedding("model.embed_tokens", self.config.vocab_size, self.hidden, scale=scale)

    def norm(self, x: Op, name: str | None, size: int | None = None, **how: Any) -> Op:
        """Of the whole row, or of each `size` numbers. With no name, it has no weight."""
        gain, how = name and f"{name}.weight", {"offset": self._norm_offset} | how
        return ops.Norm(x, gain, size or x.width, self._epsilon, **how)

    def project(self, x: Op, at: str, widths: dict[str, int], has_bias: bool = False) -> list[Op]:
        """Several projections of x, in one product."""
        joined = ops.Linear(x, {f"{at}.{name}": width for name, width in widths.items()}, has_bias)
        return ops.split(joined, *widths.values())

    def project_pair(self, first: Op, second: Op, name: str) -> Op:
        """One projection of both side by side, as the sum of its two halves'."""
        shapes = (self.hidden, 2 * first.width), (self.hidden, 2, first.width)
        for half in range(2):
            self.parts[f"{name}.{half}.weight"] = Part(
                f"{name}.weight", *shapes, (slice(None), half)
            )
        return self.output(second, f"{name}.1", residual=self.output(first, f"{name}.0"))

    def head_size(self, layer: int) -> int:
        config = self.config.per_layer_config[layer]
        return int(getattr(config, "head_dim", None) or self.hidden // config.num_attention_heads)

    def qkv_widths(self, layer: int) -> dict[str, int]:
        config, head = self.config.per_layer_config[layer], self.head_size(layer)
        queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
        return {"q_proj": queries, "k_proj": keys, "v_proj": keys}

    def qkv(self, x: Op, at: str, layer: int, has_bias: bool = False) -> list[Op]:
        return self.project(x, at, self.qkv_widths(layer), has_bias)

    def head_norms(self, layer: int, at: str, **parts: Op) -> list[Op]:
        """Each of these under the norm that its keyword names, head by head."""
        return [self.norm(x, f"{at}.{name}", self.head_size(layer)) for name, x in parts.items()]

    def angles(self, layer: int) -> ops.Angles:
        if (kind := self.layer_type(layer)) not in self._angles:
            self._angles[kind] = angles_of(self.config, kind, self.head_size(layer))
        return self._angles[kind]

    def rotated(self, layer: int, *parts: Op) -> list[Op]:
        return [ops.Rotary(x, self.angles(layer), self.head_size(layer)) for x in parts]

    def layer_type(self, layer: int) -> str:
        if kinds := setting(self.config, "layer_types"):
            return str(kinds[layer])
        return "sliding_attention" if setting(self.config, "sliding_window") else "full_attention"

    def attention(
        self,
        layer: int,
        qkv: list[Op],
        scale: float | None = None,
        softcap: float | None = None,
        sinks: str | None = None,
    ) -> ops.Attention:
        (query, key, value), head = qkv, self.head_size(layer)
        is_sliding = self.layer_type(layer) == "sliding_attention"
        window = self.config.sliding_window if is_sliding else None
        params = AttentionParams(head**-0.5 if scale is None else scale, window, softcap)
        shape = KVShape(key.width // head, head, head)
        return ops.Attention(query, key, value, next(self._cache_layers), shape, params, sinks)

    def output(self, x: Op, name: str, has_bias: bool = False, **how: Any) -> Op:
        """The projection back to the residual stream's width."""
        return ops.Linear(x, {name: self.hidden}, has_bias, **how)

    def mlp(
        self,
        x: Op,
        at: str,
        inner: int,
        activation: ops.Gated = "swiglu",
        has_bias: bool = False,
        **how: Any,
    ) -> Op:
        gate_up = {f"{at}.gate_proj": inner, f"{at}.up_proj": inner}
        gated = ops.Linear(x, gate_up, has_bias, activation)
        return self.output(gated, f"{at}.down_proj", has_bias, **how)

    def router(self, x: Op, name: str, experts: int, has_bias: bool = False) -> Op:
        """It is tiny, and a rounding there swaps whole experts, so it stays as stored."""
        return ops.Linear(x, {name: experts}, has_bias, may_quantize=False)

    def experts(self, x: Op, scores: Op, at: str, inner: int, top_k: int, **how: Any) -> Op:
        """A checkpoint stores them one by one, or as two stacks."""
        count, hidden = scores.width, self.hidden
        gate_up = f"{at}.gate_up_proj", (count, 2 * inner, hidden), (count, 2, inner, hidden)
        down = f"{at}.down_proj", (count, hidden, inner), (count, hidden, inner)
        for n in range(count):
            self.parts[f"{at}.{n}.gate_proj.weight"] = Part(*gate_up, (n, 0))
            self.parts[f"{at}.{n}.up_proj.weight"] = Part(*gate_up, (n, 1))
            self.parts[f"{at}.{n}.down_proj.weight"] = Part(*down, (n,))
        return ops.Experts(x, scores, at, inner, top_k, **how)

    def graph(
        self, x: Op, norm: str = "model.norm", unused: tuple[str, ...] = (), **head: Any
    ) -> Graph:
        logits = ops.Linear(self.norm(x, norm), {"lm_head": self.config.vocab_size}, **head)
        pair = "model.embed_tokens.weight", "lm_head.weight"
        tied = pair if self.config.tie_word_embeddings else None
        return Graph(selecting(logits, x), [], tied, "model.", self.parts, unused)
