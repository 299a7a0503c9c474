"""Gemma 2 and 3: a norm before and after each branch, and most layers with a sliding window."""

from typing import Any

from engine.modeling.architectures.decoder import GELU_TANH, Decoder, has_only_layers
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph

MODEL_TYPES = "gemma2", "gemma3_text"


def covers(config: Any) -> bool:
    is_plain = config.hidden_activation in GELU_TANH and not config.use_bidirectional_attention
    return is_plain and covers_rope(config) and has_only_layers(config)


def define(config: Any) -> Graph:
    model, has_bias = Decoder(config, config.rms_norm_eps, norm_offset=1), config.attention_bias
    is_second = config.model_type == "gemma2"
    scale = config.query_pre_attn_scalar**-0.5
    softcap = config.attn_logit_softcapping if is_second else None
    x = model.embedding(scale=model.hidden**0.5)
    for layer, at in model.layers:
        own = f"{at}.self_attn"
        query, key, value = model.qkv(model.norm(x, f"{at}.input_layernorm"), own, layer, has_bias)
        if not is_second:
            query, key = model.head_norms(layer, own, q_norm=query, k_norm=key)
        mixed = model.attention(layer, [*model.rotated(layer, query, key), value], scale, softcap)
        branch = model.output(mixed, f"{own}.o_proj", has_bias)
        x = model.norm(branch, f"{at}.post_attention_layernorm", residual=x)

        normed = model.norm(x, f"{at}.pre_feedforward_layernorm")
        branch = model.mlp(normed, f"{at}.mlp", config.intermediate_size, "geglu")
        x = model.norm(branch, f"{at}.post_feedforward_layernorm", residual=x)
    return model.graph(x, softcap=config.final_logit_softcapping)
