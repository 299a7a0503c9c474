"""Gemma 4: an input for each layer, last layers that share keys and values, and experts."""

from dataclasses import replace
from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.decoder import GELU_TANH, Decoder, has_only_layers, setting
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph
from engine.modeling.ops import Op

MODEL_TYPES = "gemma4_text", "gemma4_unified_text"


def covers(config: Any) -> bool:
    storing = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    has_layer_inputs = setting(config, "hidden_size_per_layer_input")
    return (
        config.hidden_activation in GELU_TANH
        and covers_rope(config)
        and has_only_layers(config)
        and {*storing} == {*config.layer_types}
        and (not has_layer_inputs or config.vocab_size_per_layer_input >= config.vocab_size)
    )


def define(config: Any) -> Graph:
    model = Decoder(config, config.rms_norm_eps)
    x = model.embedding(scale=model.hidden**0.5)
    layer_inputs, unused = _layer_inputs(model, x), list[str]()
    stored: dict[str, ops.Attention] = {}  # the last of each type that stores keys and values
    for layer, at in model.layers:
        own, kind = f"{at}.self_attn", model.layer_type(layer)
        normed = model.norm(x, f"{at}.input_layernorm")
        if shares := layer >= len(model.layers) - config.num_kv_shared_layers:
            mixed = _sharing_attention(model, normed, own, layer, stored[kind])
            unused += [f"{own}.k_", f"{own}.v_"]
        else:
            mixed = stored[kind] = _attention(model, normed, own, layer)
        inner = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        x = after_attention(
            model, x, mixed, at, inner, layer_inputs[layer] if layer_inputs else None
        )
    return model.graph(x, unused=tuple(unused), softcap=config.final_logit_softcapping)


def after_attention(
    model: Decoder, x: Op, mixed: Op, at: str, inner: int, layer_input: Op | None = None
) -> Op:
    """The rest of a layer."""
    branch = model.output(mixed, f"{at}.self_attn.o_proj", model.config.attention_bias)
    x = model.norm(branch, f"{at}.post_attention_layernorm", residual=x)

    normed = model.norm(x, f"{at}.pre_feedforward_layernorm")
    branch = model.mlp(normed, f"{at}.mlp", inner, "geglu")
    if setting(model.config, "enable_moe_block"):
        dense = model.norm(branch, f"{at}.post_feedforward_layernorm_1")
        mixture = _experts(model, x, at)
        branch = model.norm(mixture, f"{at}.post_feedforward_layernorm_2", residual=dense)
    x = model.norm(branch, f"{at}.post_feedforward_layernorm", residual=x)

    if layer_input:
        width = {f"{at}.per_layer_input_gate": layer_input.width}
        gated = ops.Multiply(ops.Linear(x, width, activation="gelu_tanh"), layer_input)
        branch = model.output(gated, f"{at}.per_layer_projection")
        x = model.norm(branch, f"{at}.post_per_layer_input_norm", residual=x)
    return ops.Scale(x, f"{at}.layer_scalar")


def _layer_inputs(model: Decoder, x: Op) -> list[Op]:
    """A projection of the token's embedding, plus a second embedding, over the root of 2."""
    if not (size := setting(model.config, "hidden_size_per_layer_input")):
        return []
    width, rows = size * len(model.layers), model.config.vocab_size_per_layer_input
    projected = ops.Linear(x, {"model.per_layer_model_projection": width}, scale=x.width**-0.5)
    normed = model.norm(projected, "model.per_layer_projection_norm", size, scale=0.5**0.5)
    name = "model.embed_tokens_per_layer"
    both = ops.Embedding(name, rows, width, scale=(size / 2) ** 0.5, residual=normed)
    return ops.split(both, *[size] * len(model.layers))


def _attention(model: Decoder, x: Op, at: str, layer: int) -> ops.Attention:
    config, widths = model.config, model.qkv_widths(layer)
    if config.attention_k_eq_v and model.layer_type(layer) == "full_attention":
        del widths["v_proj"]
    query, key, *values = model.project(x, at, widths, config.attention_bias)
    value = model.norm(values[0] if values else key, None, model.head_size(layer))
    query, key = model.rotated(layer, *model.head_norms(layer, at, q_norm=query, k_norm=key))
    return model.attention(layer, [query, key, value], scale=1)


def _sharing_attention(
    model: Decoder, x: Op, at: str, layer: int, earlier: ops.Attention
) -> ops.Attention:
    query = ops.Linear(x, {f"{at}.q_proj": earlier.query.width}, model.config.attention_bias)
    (turned,) = model.rotated(layer, *model.head_norms(layer, at, q_norm=query))
    return replace(earlier, query=turned, key=None, value=None, shares=earlier)


def _experts(model: Decoder, x: Op, at: str) -> Op:
    config = model.config
    routed = ops.Norm(x, f"{at}.router.scale", x.width, config.rms_norm_eps, scale=x.width**-0.5)
    scores = model.router(routed, f"{at}.router.proj", config.num_experts)
    normed = model.norm(x, f"{at}.pre_feedforward_layernorm_2")
    inner, scales = config.moe_intermediate_size, f"{at}.router.per_expert_scale"
    how = {"activation": "geglu", "scales": scales}
    return model.experts(normed, scores, f"{at}.experts", inner, config.top_k_experts, **how)
