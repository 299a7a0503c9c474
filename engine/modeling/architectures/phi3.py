"""Phi-3 and Phi-4-mini: a Llama whose checkpoint has its projections joined."""

from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.decoder import SILU, Decoder
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph

MODEL_TYPES = ("phi3",)


def covers(config: Any) -> bool:
    return config.hidden_act in SILU and covers_rope(config, may_be_partial=True)


def define(config: Any) -> Graph:
    model = Decoder(config, config.rms_norm_eps)
    x = model.embedding()
    for layer, at in model.layers:
        normed, widths = model.norm(x, f"{at}.input_layernorm"), model.qkv_widths(layer).values()
        joined = ops.Linear(normed, {f"{at}.self_attn.qkv_proj": sum(widths)})
        query, key, value = ops.split(joined, *widths)
        mixed = model.attention(layer, [*model.rotated(layer, query, key), value])
        x = model.output(mixed, f"{at}.self_attn.o_proj", residual=x)

        normed = model.norm(x, f"{at}.post_attention_layernorm")
        gate_up = {f"{at}.mlp.gate_up_proj": 2 * config.intermediate_size}
        gated = ops.Linear(normed, gate_up, activation="swiglu")
        x = model.output(gated, f"{at}.mlp.down_proj", residual=x)
    return model.graph(x)
