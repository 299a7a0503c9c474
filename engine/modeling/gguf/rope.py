"""A GGUF file's rotary embedding, as Transformers' configs state one."""

import math
from typing import Any

from engine.errors import InputError
from engine.modeling.gguf.settings import MOST_TOKENS, Settings

DIVISORS, SHORT, LONG = (f"rope_{x}.weight" for x in ("freqs", "factors_short", "factors_long"))
TENSORS = DIVISORS, SHORT, LONG


def rope_scheme(file: Settings) -> dict[str, Any]:
    """That of the layers with full attention."""
    scheme = {"rope_type": "default", "rope_theta": file.number("rope.freq_base", 10_000)}
    if (size := _size(file)) < file.head_size:
        scheme["partial_rotary_factor"] = (size + 0.5) / file.head_size  # Transformers rounds down
    kind = file.get("rope.scaling.type", "linear")
    factor = file.number("rope.scaling.factor", 0) or file.number("rope.scale_linear", 0) or 1.0
    if SHORT in file.tensors or LONG in file.tensors or kind == "longrope":
        return scheme | _long_rope(file)
    if kind not in ("none", "linear", "yarn"):
        raise InputError(f"its rope.scaling.type is {kind!r:.40}, which no definition computes")
    if file.number("rope.scaling.attn_factor", 1) != 1:
        raise InputError("it has a rope.scaling.attn_factor, and no LongRoPE factors")
    if kind == "yarn":
        return scheme | _yarn(file, factor)
    if kind == "linear" and factor != 1:
        return scheme | {"rope_type": "linear", "factor": factor}
    return scheme


def rope_by_layer_type(file: Settings, sliding_theta: float) -> dict[str, Any]:
    """For a family whose sliding windows have a base of their own, and no scaling."""
    theta = file.number("rope.freq_base_swa", sliding_theta)
    sliding = {"rope_type": "default", "rope_theta": theta}
    return {"full_attention": rope_scheme(file), "sliding_attention": sliding}


def divisors(file: Settings) -> list[float] | None:
    """One for each frequency. Llama 3's scaling is stored so, and Gemma 4's partial RoPE."""
    if DIVISORS not in file.tensors:
        return None
    # A huge one stands for a pair that does not turn.
    return [x if x < 1e20 else math.inf for x in file.factors(DIVISORS, _size(file) // 2)]


def original_context(file: Settings) -> int:
    context = file.count("context_length", most=MOST_TOKENS)
    return file.count("rope.scaling.original_context_length", context, most=MOST_TOKENS)


def _size(file: Settings) -> int:
    size = file.count("rope.dimension_count", file.head_size, most=file.head_size)
    if size % 2:
        raise InputError(f"its rotary embedding has the odd size {size}")
    return size


def _long_rope(file: Settings) -> dict[str, Any]:
    original = original_context(file)
    return {
        "rope_type": "longrope",
        "short_factor": file.factors(SHORT, _size(file) // 2),
        "long_factor": file.factors(LONG, _size(file) // 2),
        "original_max_position_embeddings": original,
        "factor": file.count("context_length", most=MOST_TOKENS) / original,
        "attention_factor": file.number("rope.scaling.attn_factor", 1),
    }


def _yarn(file: Settings, factor: float) -> dict[str, Any]:
    scheme = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_context(file),
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1),
        # The first files of gpt-oss do not state this, which its published config does.
        "truncate": bool(file.get("rope.scaling.yarn_truncate", file.architecture != "gpt-oss")),
    }
    if multiplier := file.number("rope.scaling.yarn_log_multiplier", 0):
        scheme |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    # Below 1 it came from a config's attn_factor, which neither Transformers nor llama.cpp reads.
    if (scale := file.number("rope.scaling.yarn_attn_factor", 0)) >= 1:
        scheme["attention_factor"] = scale
    return scheme
