"""Finds the calls that would make the host wait for a GPU, on any device."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

READS = {"tolist", "item", "numpy", "cpu", "equal", "nonzero", "unique", "masked_select"}
READS |= {"__bool__", "__int__", "__index__", "__float__", "__contains__"}


class _Watch(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = function.__name__
        indexes_by_mask = name == "__getitem__" and getattr(arguments[1], "dtype", 0) == torch.bool
        if name in READS or indexes_by_mask:
            self.reads.append(name)
        return function(*arguments, **keywords or {})


@contextlib.contextmanager
def host_reads():
    with _Watch() as watch:
        yield watch.reads
