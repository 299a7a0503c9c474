"""Llama, and the families that differ from it in a few settings or by a mixture of experts."""

from dataclasses import replace
from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.decoder import SILU, Decoder, has_only_layers, setting
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph

MODEL_TYPES = (
    *("llama", "granite", "smollm3", "qwen2", "qwen3", "qwen3_moe"),
    *("mistral", "ministral3", "mixtral"),
)


def covers(config: Any) -> bool:
    return config.hidden_act in SILU and covers_rope(config) and has_only_layers(config)


def define(config: Any) -> Graph:
    model, has_bias = Decoder(config, config.rms_norm_eps), setting(config, "attention_bias", False)
    branch_scale = setting(config, "residual_multiplier", 1)
    query_angles = _growing_angles(model) if config.model_type == "ministral3" else None
    x = model.embedding(setting(config, "embedding_multiplier", 1))
    for layer, at in model.layers:
        normed = model.norm(x, f"{at}.input_layernorm")
        mixed = _attention(model, normed, f"{at}.self_attn", layer, query_angles)
        x = model.output(mixed, f"{at}.self_attn.o_proj", has_bias, scale=branch_scale, residual=x)

        normed = model.norm(x, f"{at}.post_attention_layernorm")
        if _has_experts(config, layer):
            scores = model.router(normed, f"{at}.mlp.gate", config.num_local_experts)
            inner = setting(config, "moe_intermediate_size", config.intermediate_size)
            how = {"renormalizes": setting(config, "norm_topk_prob", True), "residual": x}
            top_k = config.num_experts_per_tok
            x = model.experts(normed, scores, f"{at}.mlp.experts", inner, top_k, **how)
        else:
            how = {"has_bias": setting(config, "mlp_bias", False), "scale": branch_scale}
            x = model.mlp(normed, f"{at}.mlp", config.intermediate_size, residual=x, **how)
    return model.graph(x, scale=1 / setting(config, "logits_scaling", 1))


def _attention(
    model: Decoder, x: ops.Op, at: str, layer: int, query_angles: ops.Angles | None
) -> ops.Op:
    config, family = model.config, model.config.model_type
    has_bias = family == "qwen2" or setting(config, "attention_bias", False)
    query, key, value = model.qkv(x, at, layer, has_bias)
    if family in ("qwen3", "qwen3_moe"):
        query, key = model.head_norms(layer, at, q_norm=query, k_norm=key)
    if query_angles:
        query = ops.Rotary(query, query_angles, model.head_size(layer))
        (key,) = model.rotated(layer, key)
    elif family != "smollm3" or config.no_rope_layers[layer]:  # 1 there means that it has RoPE
        query, key = model.rotated(layer, query, key)
    return model.attention(layer, [query, key, value], setting(config, "attention_multiplier"))


def _growing_angles(model: Decoder) -> ops.Angles:
    """Ministral 3 scales a query by its position, which the angles can do as they turn it."""
    rope = model.config.rope_parameters
    growth, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    return replace(model.angles(0), growth=growth, period=period)


def _has_experts(config: Any, layer: int) -> bool:
    if config.model_type != "qwen3_moe":
        return bool(config.model_type == "mixtral")
    is_sparse = (layer + 1) % config.decoder_sparse_step == 0 and config.num_experts > 0
    return bool(is_sparse and layer not in config.mlp_only_layers)
