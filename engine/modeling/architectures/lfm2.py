"""LFM2: most layers are a gated short convolution, and the rest attention."""

from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.decoder import Decoder, has_only_layers
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph

MODEL_TYPES = ("lfm2",)


def covers(config: Any) -> bool:
    return covers_rope(config) and has_only_layers(config, "conv")


def define(config: Any) -> Graph:
    model, inner, has_bias = Decoder(config, config.norm_eps), _inner(config), config.conv_bias
    x = model.embedding()
    for layer, at in model.layers:
        normed = model.norm(x, f"{at}.operator_norm")
        if model.layer_type(layer) == "conv":
            joined = ops.Linear(normed, {f"{at}.conv.in_proj": 3 * x.width}, has_bias)
            gate_in, gate_out, value = ops.split(joined, *[x.width] * 3)
            value = ops.Multiply(value, gate_in)
            value = ops.Convolution(value, f"{at}.conv.conv", config.conv_L_cache, has_bias)
            x = model.output(
                ops.Multiply(value, gate_out), f"{at}.conv.out_proj", has_bias, residual=x
            )
        else:
            own = f"{at}.self_attn"
            query, key, value = model.qkv(normed, own, layer)
            query, key = model.head_norms(layer, own, q_layernorm=query, k_layernorm=key)
            mixed = model.attention(layer, [*model.rotated(layer, query, key), value])
            x = model.output(mixed, f"{own}.out_proj", residual=x)

        gate_up = {f"{at}.feed_forward.w1": inner, f"{at}.feed_forward.w3": inner}
        gated = ops.Linear(model.norm(x, f"{at}.ffn_norm"), gate_up, activation="swiglu")
        x = model.output(gated, f"{at}.feed_forward.w2", residual=x)
    return model.graph(x, norm="model.embedding_norm")


def _inner(config: Any) -> int:
    inner: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        inner = 2 * inner // 3
        if config.block_ffn_dim_multiplier is not None:
            inner = int(config.block_ffn_dim_multiplier * inner)
            inner += -inner % config.block_multiple_of
    return inner
