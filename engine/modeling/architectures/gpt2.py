"""GPT-2."""

from functools import partial
from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.decoder import GELU_TANH
from engine.modeling.cache_spec import AttentionParams, KVShape
from engine.modeling.graph import Graph, selecting

MODEL_TYPES = ("gpt2",)


def covers(config: Any) -> bool:
    is_tanh_gelu = config.activation_function in GELU_TANH
    return is_tanh_gelu and not config.add_cross_attention and config.n_embd % config.n_head == 0


def define(config: Any) -> Graph:
    hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    head, epsilon = hidden // config.n_head, config.layer_norm_epsilon
    linear = partial(ops.Linear, has_bias=True, is_transposed=True)

    def norm(x: ops.Op, name: str, **how: Any) -> ops.Op:
        return ops.Norm(x, f"{name}.weight", hidden, epsilon, f"{name}.bias", **how)

    x: ops.Op = ops.Embedding("transformer.wte", config.vocab_size, hidden)
    x = ops.Embedding("transformer.wpe", config.n_positions, hidden, by_position=True, residual=x)
    for layer in range(config.n_layer):
        at = f"transformer.h.{layer}"
        joined = linear(norm(x, f"{at}.ln_1"), {f"{at}.attn.c_attn": 3 * hidden})
        query, key, value = ops.split(joined, hidden, hidden, hidden)
        scale = head**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        shape = KVShape(config.n_head, head, head)
        mixed = ops.Attention(query, key, value, layer, shape, AttentionParams(scale))
        x = linear(mixed, {f"{at}.attn.c_proj": hidden}, residual=x)

        wide = linear(norm(x, f"{at}.ln_2"), {f"{at}.mlp.c_fc": inner}, activation="gelu_tanh")
        x = linear(wide, {f"{at}.mlp.c_proj": hidden}, residual=x)

    normed = norm(x, "transformer.ln_f", has_outliers=True)
    logits = ops.Linear(normed, {"lm_head": config.vocab_size})
    tied = ("transformer.wte.weight", "lm_head.weight") if config.tie_word_embeddings else None
    return Graph(selecting(logits, x), tied=tied, prefix="transformer.")
