"""OLMo 2 and 3: a norm follows each branch, and another spans all of a token's queries or keys."""

from typing import Any

from engine.modeling.architectures.decoder import SILU, Decoder, has_only_layers
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph

MODEL_TYPES = "olmo2", "olmo3"


def covers(config: Any) -> bool:
    return config.hidden_act in SILU and covers_rope(config) and has_only_layers(config)


def define(config: Any) -> Graph:
    model, has_bias = Decoder(config, config.rms_norm_eps), config.attention_bias
    x = model.embedding()
    for layer, at in model.layers:
        own = f"{at}.self_attn"
        query, key, value = model.qkv(x, own, layer, has_bias)
        query, key = model.norm(query, f"{own}.q_norm"), model.norm(key, f"{own}.k_norm")
        mixed = model.attention(layer, [*model.rotated(layer, query, key), value])
        branch = model.output(mixed, f"{own}.o_proj", has_bias)
        x = model.norm(branch, f"{at}.post_attention_layernorm", residual=x)

        branch = model.mlp(x, f"{at}.mlp", config.intermediate_size)
        x = model.norm(branch, f"{at}.post_feedforward_layernorm", residual=x)
    return model.graph(x)
