"""GPT-2."""

from functools import partial
from typing import Any

from engine.modeling import graph as g
from engine.modeling.kv_cache import AttentionParams


def covers(config: Any) -> bool:
    is_tanh_gelu = config.activation_function in ("gelu_new", "gelu_pytorch_tanh")
    return is_tanh_gelu and not config.add_cross_attention and config.n_embd % config.n_head == 0


def define(config: Any) -> g.Graph:
    hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    norm = partial(g.Norm, size=hidden, epsilon=config.layer_norm_epsilon, is_layer_norm=True)
    linear = partial(g.Linear, has_bias=True, is_transposed=True)

    x: g.Op = g.Embedding("transformer.wte", config.vocab_size, hidden)
    x = g.Embedding("transformer.wpe", config.n_positions, hidden, by_position=True, residual=x)
    for layer in range(config.n_layer):
        at = f"transformer.h.{layer}"
        joined = linear(norm(x, f"{at}.ln_1"), {f"{at}.attn.c_attn": 3 * hidden})
        query, key, value = g.split(joined, hidden, hidden, hidden)
        scale = (hidden // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        mixed: g.Op = g.Attention(query, key, value, layer, config.n_head, AttentionParams(scale))
        if layer == config.n_layer - 1:  # the other tokens were only needed for the cache
            x, mixed = g.Select(x), g.Select(mixed)
        x = linear(mixed, {f"{at}.attn.c_proj": hidden}, residual=x)

        wide = linear(norm(x, f"{at}.ln_2"), {f"{at}.mlp.c_fc": inner}, activation="gelu_tanh")
        x = linear(wide, {f"{at}.mlp.c_proj": hidden}, residual=x)

    logits = g.Linear(
        norm(x, "transformer.ln_f", has_outliers=True), {"lm_head": config.vocab_size}
    )
    tied = ("transformer.wte.weight", "lm_head.weight") if config.tie_word_embeddings else None
    return g.Graph([logits, x], tied=tied, prefix="transformer.")
