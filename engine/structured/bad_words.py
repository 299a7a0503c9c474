"""Runs of tokens that an output may not hold. The last token is banned after the others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from engine.structured.constraint import as_bits


class BadWords:
    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._ends = defaultdict[tuple[int, ...], set[int]](set)
        for *start, last in words:
            self._ends[tuple(start)].add(last)
        # The sampler bans these by itself, which needs no mask.
        self.single_tokens = sorted(self._ends.pop((), ()))
        self._lengths = {*map(len, self._ends)}
        self.longest_start = max(self._lengths, default=0)

    def banned_after(self, output: Sequence[int]) -> int:
        """A bit for each token."""
        starts = {tuple(output[-length:]) for length in self._lengths}
        return as_bits(token for start in starts for token in self._ends.get(start, ()))

    def is_in(self, tokens: Sequence[int]) -> bool:
        return any(
            token in self.single_tokens or self.banned_after(tokens[:at]) >> token & 1
            for at, token in enumerate(tokens)
        )
