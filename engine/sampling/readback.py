"""Gathers a step's small results, so that the host waits for the device once."""

from collections.abc import Callable

import torch
from torch import Tensor

Table = Callable[[int], list[float]]  # a row's numbers


class Readback:
    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._size = 0
        self._numbers: list[float] = []

    def add(self, table: Tensor) -> Table:
        """Asking for a row reads all that was added by then. float64 holds any id exactly."""
        start, width = self._size, table.shape[1]
        self._waiting.append(table.flatten().double())
        self._size += table.numel()

        def row(index: int) -> list[float]:
            if start >= len(self._numbers):
                self._numbers += torch.cat(self._waiting).tolist()
                self._waiting.clear()
            return self._numbers[start + index * width : start + (index + 1) * width]

        return row
