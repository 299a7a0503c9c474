"""A step's drafted tokens. A model's stay on the device until the target has drawn its own."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from engine.sampling.gate import SampledTokens
from engine.sampling.packing import as_longs


class Proposal:
    """`lengths[place]` tokens for each sequence that draws.

    `known` has those that the host has, which have passed the gate. A model drafts the others.
    """

    def __init__(
        self, lengths: list[int], device: torch.device, known: dict[int, list[int]] | None = None
    ) -> None:
        self.lengths, self.device, self.known = lengths, device, known or {}
        self._sources: dict[int, list[tuple[SampledTokens, int]]] = {}

    @cached_property
    def token_ids(self) -> Tensor:
        """Padded with -1, and by a column more, so that the row after a whole draft finds one."""
        width = max(self.lengths, default=0) + 1
        if not self.known:
            return torch.full((len(self.lengths), width), -1, device=self.device)
        drafts = (self.known.get(place, []) for place in range(len(self.lengths)))
        padded = (token for draft in drafts for token in draft + [-1] * (width - len(draft)))
        return as_longs(padded, self.device).view(-1, width)

    def extend(self, places: list[int], sampled: SampledTokens) -> None:
        """Adds a token to these sequences, which all have equally many."""
        column = len(self._sources.get(places[0], ()))
        rows = slice(None) if len(places) == len(self.lengths) else as_longs(places, self.device)
        self.token_ids[rows, column] = sampled.safe_ids
        for row, place in enumerate(places):
            self._sources.setdefault(place, []).append((sampled, row))

    def cut(self, place: int, tokens: list[int]) -> None:
        """Leaves this start of a draft that has been read."""
        if len(tokens) < self.lengths[place] and "token_ids" in vars(self):
            self.token_ids[place, len(tokens) :].fill_(-1)
        self.lengths[place], self.known[place] = len(tokens), tokens
        self._sources.pop(place, None)

    def at(self, cells: Iterable[tuple[int, int]]) -> Tensor:
        """The id at each (place, column). One that failed the gate has a legal stand-in."""
        width = self.token_ids.shape[1]
        return self.token_ids.take(as_longs((width * x + y for x, y in cells), self.device))

    def unread(self) -> Tensor | None:
        """The tokens that only the device has, in order."""
        if not self._sources:
            return None
        return self.at((x, y) for x in sorted(self._sources) for y in range(self.lengths[x]))

    def read(self, place: int) -> list[int]:
        """The tokens before the first that failed the gate."""
        tokens = list(self.known.get(place, ()))
        for sampled, row in self._sources.get(place, ()):
            if (token := sampled.drafted_token(row)) is None:
                break
            tokens.append(token)
        return tokens
