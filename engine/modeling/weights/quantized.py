"""Quantized safetensors: FP8 with its scales, and MXFP4 experts as gpt-oss has them."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.graph import Graph
from engine.modeling.weights.weight import FLOAT8, Weight, from_blocks

# Activations and the cache are not rounded to FP8 here, so these have no use.
_IDLE_SCALES = re.compile(r"(\.(input|[kv]|kv)|activation)_scale(_ub)?$")
_PACKED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj_blocks")


def scheme_of(config: Any) -> str | None:
    """FP8, MXFP4, or None for plain numbers. Any other scheme is refused by its name."""
    own, text = (
        getattr(x, "quantization_config", None) for x in (config, config.get_text_config())
    )
    if not (settings := own or text):
        return None
    name = settings.get("quant_method") or "an unnamed scheme"
    detail = settings.get("quant_algo" if name == "modelopt" else "format")
    if name == "mxfp4" and config.model_type == "gpt_oss":
        return "MXFP4"
    if name in ("fp8", "fbgemm_fp8") or detail in ("float-quantized", "FP8"):
        if settings.get("transform_config"):
            raise InputError(f"it is quantized with {name} after a rotation, which does not load")
        if any(size & (size - 1) for size in settings.get("weight_block_size") or ()):
            raise InputError("its FP8 weight_block_size is not a power of two")
        return "FP8"
    name = f"{name} ({detail})" if detail else name
    raise InputError(
        f"it is quantized with {name:.60}, and only FP8, gpt-oss's MXFP4 and GGUF files load; "
        "take one of those, or the original with quantize int4"
    )


def expected_types(scheme: str, graph: Graph) -> dict[str, str]:
    """Which matrices to expect in that scheme, before any is fetched."""
    matrices = (name for name, spec in graph.weights.items() if len(spec.shape) == 2)
    return {name: scheme for name in matrices if scheme == "FP8" or ".experts." in name}


def unpacked(stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """With each quantized weight and its scales as one."""
    weights = {name: each for name, each in stored.items() if not _IDLE_SCALES.search(name)}
    for name, weight in stored.items():
        if experts := _PACKED_EXPERTS.fullmatch(name):
            scales = weights.pop(name.removesuffix("blocks") + "scales", None)
            weights |= _experts(experts[1], experts[2], weights.pop(name), scales)
        elif weight.encoding in FLOAT8:
            scales = weights.pop(f"{name}_scale_inv", None) or weights.pop(f"{name}_scale", None)
            weights[name] = _scaled(name, weight, scales)
    return weights


def _scaled(name: str, weight: Weight, scales: Weight | None) -> Weight:
    """A scale serves the whole weight, a row, or a block whose sides are powers of two."""
    if scales is None:
        raise InputError(f"its FP8 weight {name} has no scales")
    counts = (*scales.shape, 1, 1, 1)[: len(weight.shape)]
    sides = [
        1 << (-(-size // n) - 1).bit_length() for size, n in zip(weight.shape, counts, strict=True)
    ]
    needed = tuple(-(-size // side) for size, side in zip(weight.shape, sides, strict=True))
    if needed != counts or len(scales.shape) > len(counts):
        raise InputError(f"the scales of its FP8 weight {name} do not fit it")

    def rows(part: slice) -> Tensor:
        factors = scales.read().view(counts)
        if factors.dtype == torch.uint8:
            factors = factors.view(torch.float8_e8m0fnu)
        factors = factors.float()[torch.arange(weight.shape[0])[part] // sides[0]]
        for axis, size in enumerate(weight.shape[1:], 1):
            factors = factors.index_select(axis, torch.arange(size) // sides[axis])
        return (weight.rows(part).float() * factors).bfloat16()

    return Weight(weight.shape, torch.bfloat16, rows)


def _experts(at: str, kind: str, codes: Weight, scales: Weight | None) -> dict[str, Weight]:
    """`codes` is [experts, outputs, blocks, 16], in which gates alternate with values."""
    are_bytes = scales and {codes.encoding, scales.encoding} == {torch.uint8}
    if not (scales and are_bytes and len(scales.shape) == 3 and codes.shape == (*scales.shape, 16)):
        raise InputError(f"its MXFP4 weights {at}.{kind}_proj have no scales that fit them")
    names = kind.split("_")
    count, outputs, blocks = scales.shape

    def rows(expert: int, first: int, part: slice) -> Tensor:
        own = slice(expert, expert + 1)
        pairs, powers = (x.rows(own)[0, first :: len(names)][part] for x in (codes, scales))
        # Neighbours share a byte here, and in ggml's block, codes that are 16 apart.
        early, late = pairs[..., :8], pairs[..., 8:]
        nibbles = torch.stack([early & 15 | late << 4, early >> 4 | late & 240], -1)
        return torch.cat([powers[..., None], nibbles.flatten(2)], 2).flatten(1)

    shape = outputs // len(names), 32 * blocks
    return {
        f"{at}.{expert}.{name}_proj.weight": from_blocks(
            "MXFP4", shape, partial(rows, expert, first)
        )
        for expert in range(count)
        for first, name in enumerate(names)
    }
