"""Triton's launches on the fake GPU: each program runs its kernel's own source, in language.py."""

import ctypes
import functools
import itertools
import sys
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
import triton
from torch.multiprocessing.reductions import StorageWeakRef
from triton.runtime.jit import JITFunction

from tests.fake_gpu import language
from tests.fake_gpu.tensors import plain_torch, require_on_gpu

STORED = language.HELD | {torch.float16: np.float16, torch.bfloat16: np.uint16}
GRID = SimpleNamespace(size=(), place=())
LANGUAGE = SimpleNamespace(
    **vars(language),
    program_id=lambda axis: language.cast(GRID.place[axis], torch.int32),
    num_programs=lambda axis: language.cast(GRID.size[axis], torch.int32),
)


class Pointer:
    """All that a launch keeps of a tensor: an address, which does not keep its memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self._memory, self._dtype = StorageWeakRef(storage), tensor.dtype
        self._bytes = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        self._offset = tensor.storage_offset()

    def tile(self):
        assert not self._memory.expired(), "a launch holds a stale pointer"
        numbers = np.frombuffer(self._bytes, STORED[self._dtype])
        return language.Tile(np.int64(self._offset), language.Memory(self._dtype, numbers))


@functools.cache
def _scope(module):
    """A kernel module's names, with our language in place of Triton's."""
    scope = {"tl": LANGUAGE, "range": language.range}
    for name, value in vars(module).items():
        if isinstance(value, JITFunction):
            scope[name] = FunctionType(value.fn.__code__, scope)
        elif isinstance(value, triton.language.constexpr):
            scope[name] = value.value
    return scope


def _run(kernel, grid, arguments):
    def argument(value, parameter):
        if isinstance(value, Pointer):
            return value.tile()
        is_constant = parameter.is_constexpr or value is None
        return value if is_constant else language.cast(value, language.LITERALS[type(value)])

    values = [argument(*pair) for pair in zip(arguments, kernel.params, strict=True)]
    program = FunctionType(kernel.fn.__code__, _scope(sys.modules[kernel.fn.__module__]))
    GRID.size = (*grid, 1, 1)[:3]
    with np.errstate(all="ignore"):
        for place in itertools.product(*map(range, GRID.size)):
            GRID.place = place
            program(*values)


def install(patch, gpu):
    def launch(kernel, *arguments, grid, warmup, **options):
        name = kernel.fn.__name__
        assert min(grid) > 0 and max(grid[1:], default=1) < 65536, f"{name} has the grid {grid}"
        with plain_torch():
            require_on_gpu(arguments, name)
            frozen = [Pointer(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        gpu.submit(name, lambda: gpu.runs(name) and _run(kernel, grid, frozen))

    patch.setattr(JITFunction, "run", launch)
