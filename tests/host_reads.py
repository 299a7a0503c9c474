"""Finds the calls that would make the host wait for a GPU, on any device."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

READS = {"tolist", "item", "numpy", "cpu", "equal", "nonzero", "unique", "masked_select"}
READS |= {"__bool__", "__int__", "__index__", "__float__", "__contains__"}


class _Watch(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads, self._copies = [], []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, result = function.__name__, function(*arguments, **keywords or {})
        indexes_by_mask = name == "__getitem__" and getattr(arguments[1], "dtype", 0) == torch.bool
        if (name in READS or indexes_by_mask) and not any(x is arguments[0] for x in self._copies):
            self.reads.append(name)
        if name == "cpu" or (name == "to" and arguments[1:2] == ("cpu",)):
            # On a CPU it is the same tensor. A GPU's copy may not have arrived, so leave that.
            result = result.clone() if result is arguments[0] else result
            self._copies = [*self._copies[-99:], result]
        return result


@contextlib.contextmanager
def host_reads():
    with _Watch() as watch:
        yield watch.reads
