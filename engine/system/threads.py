"""The CPU's threads: the kernels' pool, and torch's own, which are OpenMP's."""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engine.errors import warn
from engine.system import cgroups
from engine.system.native import cpu_library

_PAUSE_HARD = 2  # omp_pause_hard
_outside = threading.local()  # torch's setting, while `torch_threads` overrides it


def usable_threads() -> int:
    """As many as torch is set to, but no more than can run at once."""
    wanted: int = getattr(_outside, "threads", 0) or torch.get_num_threads()
    return wanted if wanted == 1 else min(wanted, _processors())


def start_kernel_threads() -> int:
    """Starts any that the calling thread lacks, and returns their number."""
    if (wanted := usable_threads()) == 1:
        return 1
    mask = _bound_processors()
    started: int = cpu_library().functions.tokenrace_start_threads(wanted, mask, len(mask))
    if started < wanted:
        warn(f"the system refused more threads, so the CPU kernels use {started} of {wanted}")
    return min(started, wanted)


@contextmanager
def torch_threads(is_serial: bool, threads: int | None = None) -> Iterator[None]:
    """Limits torch's operations on this thread, and leaves the kernels their `threads`.

    Each of those operations waits for all of its threads, which is slow on a busy machine. They
    then spin for milliseconds, on the cores that the kernels need.
    """
    before = torch.get_num_threads()
    if before == 1 and not threads:
        yield
        return
    # torch.set_num_threads would reach other threads too, and rebuild a pool each time.
    set_threads = openmp.omp_set_num_threads if (openmp := _openmp()) else lambda _: None
    try:
        _outside.threads = threads or before
        set_threads(1 if is_serial else usable_threads())
        yield
    finally:
        set_threads(before)
        _outside.threads = 0


def check_threads(threads: int | None) -> None:
    if threads and threads > (most := _processors()):
        warn(f"threads is {threads}, but only {most} can run at once, so that many are used")


@functools.cache
def end_torch_threads_at_each_fork() -> None:
    """A child would wait for ever for threads that it does not have. Both start new ones."""
    if openmp := _openmp():
        os.register_at_fork(before=lambda: openmp.omp_pause_resource_all(_PAUSE_HARD))


def _processors() -> int:
    openmp = _openmp()
    return min(openmp.omp_get_num_procs() if openmp else os.cpu_count() or 1, _quota())


@functools.cache
def _quota() -> int:
    return math.ceil(min(cgroups.cpu_limit(), 2**20))


@functools.cache
def _openmp() -> ctypes.CDLL | None:
    library = ctypes.CDLL(torch._C.__file__)  # a look-up also searches what it links to
    return library if hasattr(library, "omp_pause_resource_all") else None


@functools.cache
def _bound_processors() -> bytes:
    """Under OMP_PROC_BIND the caller is tied to one processor, and helpers need a mask of all."""
    if not (openmp := _openmp()):
        return b""
    mask = 0
    for place in range(openmp.omp_get_num_places()):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        mask |= sum(1 << each for each in ids)
    return mask.to_bytes(-(-mask.bit_length() // 64) * 8, "little")
