"""Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

from engine.modeling.attention import AttentionParams
from engine.modeling.backends.cpu.program import Program, Rows
from engine.modeling.backends.cpu.weights import Weights
from engine.modeling.backends.transformers.forward import Model


def covers(config: Any) -> bool:
    rope = config.rope_parameters
    return (
        config.hidden_act in ("silu", "swish")
        and rope.get("rope_type") in ("default", "linear", "llama3", "yarn")
        and rope.get("partial_rotary_factor") in (None, 1)
    )


def define(skeleton: Model, read: Weights, do: Program) -> Rows:
    config, body = skeleton.config, skeleton.model
    rotary = type(body.rotary_emb)(config)  # the skeleton's has no numbers
    angles = do.angles(rotary.inv_freq, rotary.attention_scaling)
    window = config.sliding_window if config.model_type == "mistral" else None
    embedding, head = read.embedding_and_head()

    x = do.embed(embedding)
    for layer in body.layers:
        attention, mlp = layer.self_attn, layer.mlp
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        joined = do.linear(do.norm(x, read.norm(layer.input_layernorm)), read.matrix(*projections))
        query, key, value = joined.split(*(each.out_features for each in projections))
        if config.model_type == "qwen3":
            query = do.norm(query, read.norm(attention.q_norm))
            key = do.norm(key, read.norm(attention.k_norm))
        query, key = do.rotate(query, angles), do.rotate(key, angles)
        params = AttentionParams(attention.scaling, getattr(attention, "sliding_window", window))
        mixed = do.attend(query, key, value, config.num_key_value_heads, params)
        if layer is body.layers[-1]:  # the other tokens were only needed for the cache
            x, mixed = do.wanted(x), do.wanted(mixed)
        do.linear(mixed, read.matrix(attention.o_proj), add_to=x)

        normed = do.norm(x, read.norm(layer.post_attention_layernorm))
        gated = do.linear(normed, read.matrix(mlp.gate_proj, mlp.up_proj, is_gated=True))
        do.linear(gated, read.matrix(mlp.down_proj), add_to=x)
    return do.linear(do.norm(x, read.norm(body.norm)), head)
