"""Proposes what followed the last few tokens earlier in the same text (prompt lookup).

It stands in for suffix.py wherever a draft can change a text, which other texts must never do.
"""

import sys
from itertools import accumulate, cycle, islice
from operator import mul
from weakref import WeakKeyDictionary

from engine.scheduling.sequence import Sequence
from engine.spec_decode.proposer import Offer, Proposer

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


class NgramProposer(Proposer):
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()

    def offer(self, sequence: Sequence, most: int) -> Offer:
        if (index := self._indexes.get(sequence)) is None:
            index = self._indexes[sequence] = NgramIndex(sequence.token_ids)
        size, token_ids = index.match()[0], index.continuation(most)
        # Each hit lengthens the match.
        rates = (min(0.9, 1 - 0.85**each) for each in range(size, size + len(token_ids)))
        return Offer(token_ids, [*accumulate(rates, mul)])
