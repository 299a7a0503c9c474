"""A CUDA graph runs nothing as it captures, and then holds bare addresses."""

import contextlib
from functools import partial

from tests.fake_gpu.tensors import plain_torch


class Graph:
    def __init__(self, gpu):
        self._gpu, self.work = gpu, []

    @contextlib.contextmanager
    def capture(self):
        self._gpu.capturing = self
        try:
            yield
        finally:
            self._gpu.capturing = None

    def own(self, tensor, is_unwritten):
        """Memory from the graph's pool, which other graphs share. So no replay finds it as the
        last one left it."""
        self.work.append(partial(self._gpu.poison, tensor) if is_unwritten else tensor.zero_)

    def replay(self):
        self._gpu.calls.append("replay")
        with plain_torch():
            for work in self.work:
                work()
