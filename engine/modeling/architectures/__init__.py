"""The model definitions. Each has `covers(config)`, which lists the settings that it computes,
and `define(config)`, which makes its graph. docs/architecture.md shows how to add one."""

from typing import Any

from engine.modeling.architectures import gpt2, llama
from engine.modeling.graph import Graph

FAMILIES = {"llama": llama, "mistral": llama, "qwen2": llama, "qwen3": llama, "gpt2": gpt2}


def graph_of(config: Any) -> Graph | None:
    """None unless a definition computes all that the config asks for."""
    family = FAMILIES.get(config.model_type)
    is_plain = getattr(config, "is_causal", True) and getattr(config, "num_hidden_layers", 0) > 0
    return family.define(config) if family and is_plain and family.covers(config) else None
