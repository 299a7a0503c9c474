"""How much memory the device has, and how large a cache that leaves room for."""

import gc
import os
from pathlib import Path

import torch

from engine.errors import InputError
from engine.modeling.kernels.pages import return_freed_pages

# Of what the weights leave. The rest is for activations and logits, and on a CPU, other programs.
_DEFAULT_SHARE = {"cpu": 0.25, "cuda": 0.7}


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return min(physical, int(limit)) if limit.isdigit() else physical


def return_unused_memory() -> None:
    """To the system, from Python's cycles and from the pools of torch and the C library."""
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_pages()


def cache_tokens(
    requested: int | None,
    useful: int,
    weights: int,
    per_token: int,
    device: torch.device,
    memory: int,
) -> int:
    """`requested` if it fits beside the weights; if unset, as much of `useful` as fits well."""
    room = (memory - weights) // max(1, per_token)
    default = min(useful, int(room * _DEFAULT_SHARE[device.type]))
    if default < 1:
        raise InputError(
            f"too little memory: the weights need {_gib(weights)}, and {device} has {_gib(memory)}"
        )
    if requested is not None and requested > room:
        raise InputError(
            f"too little memory for kv_cache_tokens {requested:,}: {device} has "
            f"{_gib(memory - weights)} beside the weights, which holds {room:,} tokens at most"
        )
    return requested or default


def _gib(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
