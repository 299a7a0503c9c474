"""A step's drafted tokens, which stay on the device until the target has drawn its own."""

from collections.abc import Iterable
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from engine.sampling.gate import SampledTokens
from engine.sampling.packing import as_longs
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.scheduler import ScheduledSequence


class Proposal:
    """`lengths[place]` tokens for each sequence that draws."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.known: list[list[int]] = []  # the tokens, if the host has them
        self._sources: dict[int, list[tuple[SampledTokens, int]]] = {}

    @classmethod
    def of(cls, drafts: list[list[int]], device: torch.device) -> Self:
        """Of tokens that the host knows, and that have passed the gate."""
        proposal = cls([len(draft) for draft in drafts], device)
        proposal.known = drafts
        return proposal

    @cached_property
    def token_ids(self) -> Tensor:
        """Padded with -1, and by a column more, so that the row after a whole draft finds one."""
        width = max(self.lengths, default=0) + 1
        if not self.known:
            return torch.full((len(self.lengths), width), -1, device=self.device)
        padded = (token for draft in self.known for token in draft + [-1] * (width - len(draft)))
        return as_longs(padded, self.device).view(-1, width)

    def extend(self, places: list[int], sampled: SampledTokens) -> None:
        """Adds a token to these sequences, which all have equally many."""
        column = len(self._sources.get(places[0], ()))
        rows = slice(None) if len(places) == len(self.lengths) else as_longs(places, self.device)
        self.token_ids[rows, column] = sampled.safe_ids
        for row, place in enumerate(places):
            self._sources.setdefault(place, []).append((sampled, row))

    def at(self, cells: Iterable[tuple[int, int]]) -> Tensor:
        """The id at each (place, column). One that failed the gate has a legal stand-in."""
        width = self.token_ids.shape[1]
        return self.token_ids.take(as_longs((width * x + y for x, y in cells), self.device))

    def unread(self) -> Tensor | None:
        """All the tokens in order, if only the device has them."""
        if not self._sources:
            return None
        return self.at((x, y) for x, length in enumerate(self.lengths) for y in range(length))

    def read(self, place: int) -> list[int]:
        """The tokens before the first that failed the gate."""
        tokens = list(self.known[place]) if self.known else []
        for sampled, row in self._sources.get(place, ()):
            if (token := sampled.drafted_token(row)) is None:
                break
            tokens.append(token)
        return tokens


class Proposer(Protocol):
    """A kind of draft. It sees only the sequences that sample in this step."""

    guesses: tuple[float, ...]  # of its acceptance rate, after a match of 1 token, of 2, of 4...

    def match(self, scheduled: ScheduledSequence) -> int:
        """How many of the last tokens recur where its draft is copied from.

        1 if the draft is not a copy, and 0 if there is no draft for this sequence now.
        """

    def lag(self, batch: list[ScheduledSequence]) -> int:
        """About how many tokens it must prefill before it can draft for these."""
        return 0

    def propose(
        self, batch: list[ScheduledSequence], running: RunningBatch, readback: Readback
    ) -> Proposal:
        """At most `lookahead` tokens for each sequence. Nothing here waits for the device."""

    def roll_back(self, scheduled: ScheduledSequence, accepted: int) -> None:
        """Forgets the drafted tokens after these."""
        return None
