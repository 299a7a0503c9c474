"""What a device makes of quantized weights, and which type its KV cache has."""

from typing import Any

import torch

from engine.errors import InputError
from engine.modeling.architectures import graph_of
from engine.modeling.backends.base import LoadConfig, Source
from engine.modeling.gguf.model import GgufModel
from engine.modeling.weights.quantized import expected_types, scheme_of
from engine.system.memory import device_memory, gib

WIDENED_SHARE = 0.85  # of a GPU's memory; the cache and the activations need the rest


class TooLargeToWidenError(InputError):
    """Quantized weights that a GPU has no room for, though a CPU may."""


def stored_types(source: Source, config: Any, load: LoadConfig) -> dict[str, str]:
    """The type of each matrix that is stored quantized. No safetensors are fetched for this."""
    if isinstance(source, GgufModel):
        weights = source.fetch_weights().items()
        return {name: each.quantized.type for name, each in weights if each.quantized}
    if not (scheme := scheme_of(config)):
        return {}
    if load.backend == "transformers" or not (graph := graph_of(config)):
        raise InputError(f"it is stored in {scheme}, which the transformers backend does not load")
    return expected_types(scheme, graph)


def require_room_to_widen(config: Any, load: LoadConfig, label: str) -> None:
    if load.device.type == "cuda" and (graph := graph_of(config)):
        dtype, memory = load.arithmetic(config.dtype), device_memory(load.device)
        if (need := graph.parameters * dtype.itemsize) > WIDENED_SHARE * memory:
            raise TooLargeToWidenError(
                f"a GPU widens {label} to {dtype_name(dtype)}, which takes {gib(need)}, "
                f"and {load.device} has {gib(memory)}"
            )


def auto_cache_dtype(is_gguf: bool, config: Any, load: LoadConfig) -> torch.dtype:
    """Beside coarse weights, the rounding of a 16-bit cache does not show."""
    is_coarse = is_gguf or load.quantization == "int4"
    is_on_cpu = load.device.type == "cpu"
    return torch.float16 if is_coarse and is_on_cpu else load.arithmetic(config.dtype)


def with_cache_dtype(load: LoadConfig, auto: torch.dtype, label: str) -> LoadConfig:
    dtype = load.cache_dtype or auto
    if load.device.type == "cuda" and dtype != auto:
        raise InputError(
            f"kv_cache_dtype is {dtype_name(dtype)}, but on a GPU the cache follows dtype, "
            f"which is {dtype_name(auto)} for {label}"
        )
    return load._replace(cache_dtype=dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
