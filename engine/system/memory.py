"""How much memory the device has, and how large a cache that leaves room for."""

import gc
import os
import re
import resource
from contextlib import suppress
from pathlib import Path

import torch

from engine.errors import InputError
from engine.system import cgroups
from engine.system.pages import return_freed_pages

# Of what the weights leave. The rest is for activations and logits, and on a CPU, other programs.
_DEFAULT_SHARE = {"cpu": 0.25, "cuda": 0.7}


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return host_memory()


def host_memory() -> int:
    """What this process may still take, by the tightest of the limits on it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rooms = [physical, cgroups.memory_limit() - _in_use("RssAnon")]
    for kind, counter in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - _in_use(counter))
    return max(0, int(min(rooms)))


def _in_use(counter: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"{counter}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) << 10
    return 0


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
