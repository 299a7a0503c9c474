"""Gemma 4's assistant: a draft head whose layers attend to the target's keys and values."""

from dataclasses import replace
from typing import Any

from engine.errors import InputError
from engine.modeling import ops
from engine.modeling.architectures import gemma4
from engine.modeling.architectures.decoder import GELU_TANH, Decoder, has_only_layers
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph, selecting
from engine.modeling.ops import Op

MODEL_TYPES = "gemma4_assistant", "gemma4_unified_assistant"
PREFIX = "assistant."  # of its weights' names, which would otherwise be the target's


def define(config: Any, target_config: Any, target: Graph) -> Graph:
    """A token comes at the position before its own, which is the last that the cache has."""
    text, width = config.text_config, target_config.hidden_size
    _check(config, target_config)
    model, hidden = Decoder(text, text.rms_norm_eps), ops.Input(width)
    embedded = Decoder(target_config, 0).embedding(scale=width**0.5)
    x = model.project_pair(embedded, hidden, f"{PREFIX}pre_projection")
    # The target's last layer of each type that stores keys and values.
    stored = {
        x.as_layer.has_window: x for x in target.ops if isinstance(x, ops.Attention) and x.key
    }
    for layer, name in model.layers:
        at = PREFIX + name
        normed = model.norm(x, f"{at}.input_layernorm")
        earlier = stored.get(model.layer_type(layer) == "sliding_attention")
        mixed = _attention(model, normed, f"{at}.self_attn", layer, earlier)
        x = gemma4.after_attention(model, x, mixed, at, text.intermediate_size)
    normed = model.norm(x, f"{PREFIX}model.norm")
    logits = ops.Linear(normed, {f"{PREFIX}lm_head": text.vocab_size})
    others = {f"{PREFIX}post_projection": width}
    if config.use_ordered_embeddings:
        others[f"{PREFIX}masked_embedding.centroids"] = config.num_centroids
    return Graph(selecting(logits, ops.Linear(normed, others)), [hidden], parts=model.parts)


def _check(config: Any, target_config: Any) -> None:
    text = config.text_config
    if not (text.hidden_activation in GELU_TANH and covers_rope(text) and has_only_layers(text)):
        raise InputError("it has settings that no definition computes")
    for name, own, theirs in (
        ("hidden size", config.backbone_hidden_size, target_config.hidden_size),
        ("vocabulary", text.vocab_size, target_config.vocab_size),
        ("sliding window", text.sliding_window, target_config.sliding_window),
    ):
        if own != theirs:
            raise InputError(f"it is for a model with a {name} of {own}, and not {theirs}")
    clusters, top_k = config.num_centroids, config.centroid_intermediate_top_k
    if config.use_ordered_embeddings and (not 0 < top_k <= clusters or text.vocab_size % clusters):
        raise InputError(f"it takes {top_k} of {clusters} clusters of {text.vocab_size} tokens")


def _attention(model: Decoder, x: Op, at: str, layer: int, earlier: ops.Attention | None) -> Op:
    widths, head = model.qkv_widths(layer), model.head_size(layer)
    heads, kind = widths["k_proj"] // head, model.layer_type(layer)
    if not earlier or earlier.shape != (heads, head, head):
        raise InputError(f"it is for a model whose {kind} has {heads} key heads of size {head}")
    query = ops.Linear(x, {f"{at}.q_proj": widths["q_proj"]}, model.config.attention_bias)
    (normed,) = model.head_norms(layer, at, q_norm=query)
    turned = ops.Rotary(normed, replace(model.angles(layer), offset=1), head)
    # The token's own key would be the last of its window, and nothing computes that.
    window = earlier.params.window and max(1, earlier.params.window - 1)
    params = earlier.params._replace(window=window)
    return replace(earlier, query=turned, key=None, value=None, params=params)
