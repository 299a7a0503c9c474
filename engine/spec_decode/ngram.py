"""Proposes what followed the last few tokens when they came up before (prompt lookup).

It copies the sequence's own tokens, which have passed the gate.
"""

import sys
from itertools import cycle, islice
from weakref import WeakKeyDictionary

import torch

from engine.sampling.packing import as_longs
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.proposal import Proposal, Proposer

SIZES = (16, 8, 4, 3, 2, 1)  # the longest that recurs wins, and then its latest place


class NgramIndex:
    """Over a list of tokens that only grows. It holds them as a string, a character each, which
    Python searches fast. A table of n-grams would take a thousand bytes a token."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._text = ""
        self._match = 0, 0

    def match(self) -> tuple[int, int]:
        """How many of the last tokens came up before, or 0, and where they ended then."""
        if new := self._token_ids[len(self._text) :]:
            self._text += "".join([chr(token % (sys.maxunicode + 1)) for token in new])
            self._match, end = (0, 0), len(self._text) - 1
            for size in reversed(SIZES):  # a longer match ends no later than a shorter one
                if (start := self._text.rfind(self._text[-size:], 0, end)) < 0:
                    break
                end = start + size
                self._match = size, end
        return self._match

    def continuation(self, count: int) -> list[int]:
        """A copy that reaches the end of the text goes on copying itself."""
        size, end = self.match()
        return list(islice(cycle(self._token_ids[end : end + count]), count)) if size else []


class NgramDraft(Proposer):
    guesses: tuple[float, ...] = (0.25, 0.45, 0.65, 0.8, 0.9)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._indexes: WeakKeyDictionary[object, NgramIndex] = WeakKeyDictionary()

    def match(self, scheduled: ScheduledSequence) -> int:
        return self._index(scheduled).match()[0]

    def propose(
        self, batch: list[ScheduledSequence], running: RunningBatch, readback: Readback
    ) -> Proposal:
        drafts = [self._index(x).continuation(x.lookahead) if x.lookahead else [] for x in batch]
        if running.keeps_history and any(drafts):
            rows = [(place, at) for place, draft in enumerate(drafts) for at in range(len(draft))]
            token_ids = as_longs((drafts[place][at] for place, at in rows), self._device)
            running.write_drafted(running.rows(rows), token_ids)
        return Proposal.of(drafts, self._device)

    def _index(self, scheduled: ScheduledSequence) -> NgramIndex:
        if (index := self._indexes.get(scheduled.sequence)) is None:
            index = self._indexes[scheduled.sequence] = NgramIndex(scheduled.sequence.token_ids)
        return index
