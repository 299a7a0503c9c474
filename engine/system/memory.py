"""How much memory this process may take."""

import gc
import os
import re
import resource
from contextlib import suppress
from pathlib import Path

import torch

from engine.system import cgroups
from engine.system.pages import return_freed_pages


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


def gib(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"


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
