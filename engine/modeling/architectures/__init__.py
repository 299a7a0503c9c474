"""The model definitions. Each has `covers(config)`, which is false for a setting that it does
not compute, and `define(config)`. docs/architecture.md shows how to add one."""

import copy
from typing import Any

from engine.errors import InputError
from engine.modeling.architectures import (
    gemma,
    gemma4,
    gemma4_assistant,
    gpt2,
    gpt_oss,
    lfm2,
    llama,
    olmo,
    phi3,
    qwen3_5,
)
from engine.modeling.graph import Graph, for_draft_head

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
    config = _text_config(config)
    family = FAMILIES.get(config.model_type)
    is_plain = getattr(config, "is_causal", True) and getattr(config, "num_hidden_layers", 0) > 0
    if not (family and is_plain and family.covers(config)):
        return None
    graph: Graph = family.define(config)
    return graph


def has_mtp_definition(config: Any) -> bool:
    return _text_config(config).model_type in qwen3_5.MODEL_TYPES


def mtp_graphs(config: Any) -> tuple[Graph, Graph]:
    """The model's as a draft head needs it, and that of its multi-token prediction layer."""
    target = _target_of_head(config)
    return target, qwen3_5.define_mtp(_text_config(config), target)


def assistant_graphs(config: Any, assistant: Any) -> tuple[Graph, Graph]:
    """The model's as a draft head needs it, and that of an assistant with this config."""
    if (text := _text_config(config)).model_type not in gemma4.MODEL_TYPES:
        raise InputError(f"it is an assistant for Gemma 4, and not for {config.model_type}")
    target = _target_of_head(config)
    return target, gemma4_assistant.define(assistant, text, target)


def _target_of_head(config: Any) -> Graph:
    if not (graph := graph_of(config)):
        raise InputError("a draft head needs the model's definition, and none covers its config")
    return for_draft_head(graph)


def _text_config(config: Any) -> Any:
    """Publishers tie the head in either config."""
    if config.model_type not in WITH_TOWERS:
        return config
    text = copy.copy(config.text_config)
    text.tie_word_embeddings = text.tie_word_embeddings or config.tie_word_embeddings
    return text
