"""Memory straight from the system: it reads as zeros, and takes no room until it is written."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 256 << 20
_ALIGNMENT = 64


def fresh_pages(size: int) -> Tensor:
    """Bytes, in huge pages where the system has them: a pass reads far more than the TLB covers."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def return_freed_pages() -> None:
    """glibc would keep the memory of freed weights for the process's life."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Lays many matrices end to end, since each alone would fill few huge pages."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self.used = 0

    def take(self, size: int) -> Tensor:
        size += -size % _ALIGNMENT
        if size > len(self._rest):
            self._rest = fresh_pages(max(size, _SLAB_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size:]
        self.used += size
        return taken
