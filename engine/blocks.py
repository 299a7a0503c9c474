"""Who holds which blocks of the cache. Target and draft use the same block numbers."""

from engine.sequence import Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self._size = blocks
        self._free: list[int] = []
        self.tables: dict[Sequence, list[int]] = {}

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives the sequence room for this many tokens in all, unless too few blocks are free."""
        if not self.tables:
            # Starting afresh recovers any block that Ctrl-C caught between two owners. Low blocks
            # go first, so that memory that was never needed stays untouched.
            self._free = list(range(self._size - 1, -1, -1))
        missing = blocks_for(tokens) - len(self.tables.get(sequence, ()))
        if missing > len(self._free):
            return False
        self.tables.setdefault(sequence, []).extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, sequence: Sequence) -> None:
        """The next owner writes each slot before it reads it, so nothing needs clearing."""
        sequence.cached = sequence.draft_cached = 0
        self._free += self.tables.pop(sequence, ())
