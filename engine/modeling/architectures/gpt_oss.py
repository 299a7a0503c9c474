"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.decoder import Decoder, has_only_layers, setting
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph, Part

MODEL_TYPES = ("gpt_oss",)


def covers(config: Any) -> bool:
    usual = {"swiglu_limit": ops.SWIGLU_LIMIT, "swiglu_alpha": ops.SWIGLU_ALPHA}
    is_usual = all(setting(config, name, value) == value for name, value in usual.items())
    return is_usual and covers_rope(config) and has_only_layers(config)


def define(config: Any) -> Graph:
    model, has_bias = Decoder(config, config.rms_norm_eps), config.attention_bias
    x = model.embedding()
    for layer, at in model.layers:
        own = f"{at}.self_attn"
        query, key, value = model.qkv(model.norm(x, f"{at}.input_layernorm"), own, layer, has_bias)
        qkv = [*model.rotated(layer, query, key), value]
        mixed = model.attention(layer, qkv, sinks=f"{own}.sinks")
        x = model.output(mixed, f"{own}.o_proj", has_bias, residual=x)

        normed = model.norm(x, f"{at}.post_attention_layernorm")
        scores = model.router(normed, f"{at}.mlp.router", config.num_local_experts, has_bias=True)
        sizes = config.intermediate_size, config.num_experts_per_tok
        x = experts = ops.Experts(
            normed, scores, f"{at}.mlp.experts", *sizes, "clamped_swiglu", has_bias=True, residual=x
        )
        model.parts |= _parts(experts)
    return model.graph(x)


def _parts(experts: ops.Experts) -> dict[str, Part]:
    """Its stacks are transposed, and gates alternate with values."""
    at, count, hidden, inner = experts.name, experts.count, experts.width, experts.inner
    gate_up = f"{at}.gate_up_proj", (count, hidden, 2 * inner), (count, hidden, inner, 2)
    gate_up_bias = f"{at}.gate_up_proj_bias", (count, 2 * inner), (count, inner, 2)
    down = f"{at}.down_proj", (count, inner, hidden), (count, inner, hidden)
    down_bias = f"{at}.down_proj_bias", (count, hidden), (count, hidden)
    parts = {}
    for n in range(count):
        for half, name in enumerate(("gate_proj", "up_proj")):
            parts[f"{at}.{n}.{name}.weight"] = Part(*gate_up, (n, ..., half), is_transposed=True)
            parts[f"{at}.{n}.{name}.bias"] = Part(*gate_up_bias, (n, ..., half))
        parts[f"{at}.{n}.down_proj.weight"] = Part(*down, (n,), is_transposed=True)
        parts[f"{at}.{n}.down_proj.bias"] = Part(*down_bias, (n,))
    return parts
