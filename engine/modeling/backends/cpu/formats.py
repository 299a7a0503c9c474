"""Which format each matrix takes."""

import re
from collections.abc import Collection

import torch

from engine.modeling.backends.cpu import abi
from engine.modeling.weights.weight import narrowed

_LAYER = re.compile(r"\.(\d+)\.")
_HEAD_OR_VALUES = re.compile(r"(^|\.)(lm_head|embed_out|v_proj)\.weight")
_MLP_OUTPUT = re.compile(r"\.(down_proj|w2|mlp\.c_proj|fc2|dense_4h_to_h)\.weight")


def roundings(names: Collection[str], quantization: str | None) -> dict[str, str]:
    """How each of a model's weights is rounded. int4 leaves in 8 bits those that lose the most for
    their size: the head, the values, and the MLP's outputs in the last eighth of the layers."""
    if quantization != "int4":
        return dict.fromkeys(names, quantization) if quantization else {}
    layers = {name: int(found[1]) for name in names if (found := _LAYER.search(name))}
    late = (max(layers.values(), default=0) + 1) * 7 // 8

    def is_sensitive(name: str) -> object:
        is_late = layers.get(name, -1) >= late
        return _HEAD_OR_VALUES.search(name) or (is_late and _MLP_OUTPUT.search(name))

    return {name: "int8" if is_sensitive(name) else "int4" for name in names}


def format_of(encoding: torch.dtype, stored_type: str | None, rounding: str | None) -> abi.Format:
    """A quantized matrix stays as it is, unless it has no kernel or int4 would shrink it."""
    if stored_type in abi.GGML_BITS and (rounding != "int4" or abi.GGML_BITS[stored_type] <= 5):
        return stored_type
    if rounding:
        return "Q4_0" if rounding == "int4" else torch.int8
    return narrowed(encoding, torch.float16) if stored_type else encoding


def bytes_per_weight(form: abi.Format) -> float:
    if isinstance(form, str):
        return abi.GGML_BITS[form] / 8
    return 1 + 2 / 64 if form == torch.int8 else form.itemsize  # 64 share a bfloat16 step
