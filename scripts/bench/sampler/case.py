"""One call of the sampler, and the check that comes before it is timed."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bench.sampler.logits import histories
from engine.sampling import SamplingBatch, SamplingParams, Status, sample

CHECKED_AT_EACH_END = 3  # rows; the reference sorts, so all of them would take most of the run
POSITIONS = 4096  # calls before the noise repeats


class Case:
    """Rows take `settings` in turn. If any has a penalty, every row has a history as its output."""

    def __init__(
        self, logits: Tensor, settings: Sequence[SamplingParams], bitmask: Tensor | None = None
    ) -> None:
        self.logits, self.settings, self.bitmask = logits, settings[: len(logits)], bitmask
        self.params = [
            dataclasses.replace(settings[row % len(settings)], seed=row)
            for row in range(len(logits))
        ]
        penalised = any(params.has_penalty for params in settings)
        self.history = histories(logits) if penalised else torch.empty(len(logits), 0).long()

    def checked_batch(self, device: str = "cpu") -> SamplingBatch:
        """The batch, once the device's own backend has drawn the reference's tokens with it."""
        batch = SamplingBatch(self.params, output_ids=self.history, device=device)
        bitmask = None if self.bitmask is None else self.bitmask.to(device)
        ours = sample(self.logits.to(device), batch, bitmask=bitmask, backend=device)

        every = range(len(batch))
        rows = sorted({*every[:CHECKED_AT_EACH_END], *every[-CHECKED_AT_EACH_END:]})
        expected = sample(
            self.logits[rows],
            SamplingBatch([self.params[row] for row in rows], output_ids=self.history[rows]),
            bitmask=None if self.bitmask is None else self.bitmask[rows],
            backend="reference",
        )
        all_ok = (ours.status == Status.OK).all()
        if not all_ok or not ours.token_ids.cpu()[rows].equal(expected.token_ids):
            sys.exit(f"the draws differ from the reference's, on logits of {[*self.logits.shape]}")
        return batch

    def ours(self) -> Callable[[], object]:
        """`sample` on the CPU. Each call has fresh noise, but the same history."""
        batch = self.checked_batch()
        positions = itertools.cycle(position_table(POSITIONS, len(batch)).unbind())
        return lambda: sample(
            self.logits, batch, next(positions), bitmask=self.bitmask, backend="cpu"
        )

    def read(self) -> Tensor:
        """One read of the logits, which no sampler can do without."""
        return torch.amax(self.logits, dim=1)


def position_table(calls: int, rows: int) -> Tensor:
    return torch.arange(calls)[:, None].repeat(1, rows)
