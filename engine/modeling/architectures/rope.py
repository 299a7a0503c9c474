"""A config's rotary embedding. It has one scheme, or one for each type of layer."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.modeling.ops import Angles

# LongRoPE takes its short factors. config.py sees to it that those hold for the whole context.
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
DIVISORS = "frequency_divisors"  # a GGUF file may add these to a scheme, one for each frequency


def rope_schemes(config: Any) -> list[dict[str, Any]]:
    """A config has one, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def covers_rope(config: Any, may_be_partial: bool = False) -> bool:
    """`may_be_partial` is for a family that can turn only the first part of each head."""
    return all(
        (kind := each.get("rope_type")) in _KINDS
        and (
            may_be_partial
            or kind == "proportional"
            or each.get("partial_rotary_factor") in (None, 1)
        )
        for each in rope_schemes(config)
    )


def angles_of(config: Any, layer_type: str, head_size: int) -> Angles:
    rope, own = config.rope_parameters, {}
    if layer_type in rope:
        rope, own = rope[layer_type], {"layer_type": layer_type}
    if rope["rope_type"] == "default":
        size = int(head_size * (rope.get("partial_rotary_factor") or 1))
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, **own)
    if DIVISORS in rope:
        frequencies = frequencies / torch.tensor(rope[DIVISORS], dtype=torch.float32)
    return Angles(frequencies.tolist(), scale)
