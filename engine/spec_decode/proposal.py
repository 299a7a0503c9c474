"""A step's drafted tokens, which stay on the device until the target has drawn its own."""

import torch
from torch import Tensor

from engine.sampling.gate import Draws
from engine.sampling.packing import as_longs


class Proposal:
    """`lengths[place]` tokens for each sequence that draws."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        # A column more, so that the row after a whole draft finds a -1 too.
        shape = len(lengths), max(lengths, default=0) + 1
        self.token_ids = torch.full(shape, -1, dtype=torch.int64, device=device)
        self._sources: list[list[tuple[Draws, int]]] = [[] for _ in lengths]

    def extend(self, places: list[int], draws: Draws) -> None:
        """Adds a token to these sequences, which all have equally many."""
        column = len(self._sources[places[0]])
        self.token_ids[as_longs(places, self.token_ids.device), column] = draws.safe_ids
        for row, place in enumerate(places):
            self._sources[place].append((draws, row))

    def on_device(self, place: int) -> Tensor:
        """Legal ids, though one that failed the gate has a stand-in."""
        return self.token_ids[place, : self.lengths[place]]

    def read(self, place: int) -> list[int]:
        """The tokens before the first that failed the gate."""
        tokens = []
        for draws, row in self._sources[place]:
            if (token := draws.drafted_token(row)) is None:
                break
            tokens.append(token)
        return tokens
