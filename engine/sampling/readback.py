"""Gathers a step's small results, so that the host waits for the device once."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Read = Callable[[], list[Any]]  # a tensor's numbers


class Readback:
    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._lists: list[list[Any]] = []

    def add(self, tensor: Tensor) -> Read:
        """Reading one reads all that were added by then."""
        place = len(self._lists) + len(self._waiting)
        self._waiting.append(tensor)

        def read() -> list[Any]:
            if place >= len(self._lists):
                *earlier, last = self._waiting
                # Copies arrive in order, so only the last one need be waited for.
                copies = [*(each.to("cpu", non_blocking=True) for each in earlier), last.cpu()]
                self._lists += [each.tolist() for each in copies]
                self._waiting.clear()
            return self._lists[place]

        return read
