"""The model definitions. Each has `covers(config)`, which is false for a setting that it does
not compute, and `define(config)`. docs/architecture.md shows how to add one."""

import copy
from typing import Any

from engine.modeling.architectures import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    lfm2,
    llama,
    olmo,
    phi3,
    qwen3_5,
)
from engine.modeling.graph import Graph

FAMILIES = {
    name: family
    for family in (gemma, gemma4, gpt2, gpt_oss, lfm2, llama, olmo, phi3, qwen3_5)
    for name in family.MODEL_TYPES
}
# With text alone as their input, these compute what their text model does.
WITH_TOWERS = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "lfm2_vl",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
)


def graph_of(config: Any) -> Graph | None:
    """None unless a definition computes all that the config asks for."""
    if config.model_type in WITH_TOWERS:
        config = _text_config(config)
    family = FAMILIES.get(config.model_type)
    is_plain = getattr(config, "is_causal", True) and getattr(config, "num_hidden_layers", 0) > 0
    if not (family and is_plain and family.covers(config)):
        return None
    graph: Graph = family.define(config)
    return graph


def _text_config(config: Any) -> Any:
    """Publishers tie the head in either config."""
    text = copy.copy(config.text_config)
    text.tie_word_embeddings = text.tie_word_embeddings or config.tie_word_embeddings
    return text
