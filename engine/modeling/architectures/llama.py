"""Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.modeling import graph as g
from engine.modeling.kv_cache import AttentionParams


def covers(config: Any) -> bool:
    rope, layer_types = config.rope_parameters, getattr(config, "layer_types", None) or ()
    return (
        config.hidden_act in ("silu", "swish")
        and rope.get("rope_type") in ("default", "linear", "llama3", "yarn")
        and rope.get("partial_rotary_factor") in (None, 1)
        and all(kind in ("full_attention", "sliding_attention") for kind in layer_types)
    )


def define(config: Any) -> g.Graph:
    family, hidden, inner = config.model_type, config.hidden_size, config.intermediate_size
    head = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    qkv = {"q_proj": heads * head, "k_proj": kv_heads * head, "v_proj": kv_heads * head}
    out_bias = family in ("llama", "qwen3") and config.attention_bias
    qkv_bias, mlp_bias = out_bias or family == "qwen2", family == "llama" and config.mlp_bias
    angles = _angles(config, head)

    def norm(x: g.Op, name: str, size: int = hidden) -> g.Op:
        return g.Norm(x, name, size, config.rms_norm_eps)

    x: g.Op = g.Embedding("model.embed_tokens", config.vocab_size, hidden)
    for layer in range(config.num_hidden_layers):
        at = f"model.layers.{layer}"
        projections = {f"{at}.self_attn.{name}": width for name, width in qkv.items()}
        joined = g.Linear(norm(x, f"{at}.input_layernorm"), projections, qkv_bias)
        query, key, value = g.split(joined, *qkv.values())
        if family == "qwen3":
            query = norm(query, f"{at}.self_attn.q_norm", head)
            key = norm(key, f"{at}.self_attn.k_norm", head)
        query, key = g.Rotary(query, angles), g.Rotary(key, angles)
        params = AttentionParams(head**-0.5, _window(config, layer))
        mixed: g.Op = g.Attention(query, key, value, layer, kv_heads, params)
        if layer == config.num_hidden_layers - 1:  # the other tokens were only needed for the cache
            x, mixed = g.Select(x), g.Select(mixed)
        x = g.Linear(mixed, {f"{at}.self_attn.o_proj": hidden}, out_bias, residual=x)

        gate_up = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}
        gated = g.Linear(norm(x, f"{at}.post_attention_layernorm"), gate_up, mlp_bias, "swiglu")
        x = g.Linear(gated, {f"{at}.mlp.down_proj": hidden}, mlp_bias, residual=x)

    logits = g.Linear(norm(x, "model.norm"), {"lm_head": config.vocab_size})
    tied = ("model.embed_tokens.weight", "lm_head.weight") if config.tie_word_embeddings else None
    return g.Graph([logits, x], tied=tied, prefix="model.")


def _angles(config: Any, head: int) -> g.Angles:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head, 2, dtype=torch.float32) / head
        return g.Angles((1 / rope["rope_theta"] ** exponents).tolist(), 1)
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return g.Angles(frequencies.tolist(), scale)


def _window(config: Any, layer: int) -> int | None:
    if config.model_type in ("qwen2", "qwen3"):
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None
    return config.sliding_window if config.model_type == "mistral" else None
