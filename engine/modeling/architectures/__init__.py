"""The model definitions. Each has `covers(config)`, which is false for a setting that it does
not compute, and `define(config)`. docs/architecture.md shows how to add one."""

from typing import Any

from engine.modeling.architectures import gpt2, llama
from engine.modeling.graph import Graph

FAMILIES = {"llama": llama, "mistral": llama, "qwen2": llama, "qwen3": llama, "gpt2": gpt2}


def graph_of(config: Any) -> Graph | None:
    """None unless a definition computes all that the config asks for."""
    family = FAMILIES.get(config.model_type)
    is_plain = getattr(config, "is_causal", True) and getattr(config, "num_hidden_layers", 0) > 0
    if not (family and is_plain and family.covers(config)):
        return None
    graph: Graph = family.define(config)
    assert graph.outputs[0] in graph.selected, "its definition has no Select before the head"
    return graph
