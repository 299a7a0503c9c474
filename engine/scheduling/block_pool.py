"""Blocks of one kind: who holds them, and which are kept for the prefix cache."""

from collections import Counter, OrderedDict

from engine.scheduling.prefix_cache import PrefixCache


class BlockPool:
    """A block is untouched, free, held by some sequences, or idle: kept for its text alone.

    Untouched memory is taken only while at most `spare` blocks are idle. Blocks count from `first`.
    """

    def __init__(self, size: int, spare: int = 0, first: int = 0) -> None:
        self.size, self._spare, self._first = size, spare, first
        self.start_afresh()

    def start_afresh(self) -> None:
        self.prefixes = PrefixCache()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self.holders: Counter[int] = Counter()
        self.touched = 0

    @property
    def available(self) -> int:
        return self.size - self.touched + len(self._free) + len(self._idle)

    @property
    def is_whole(self) -> bool:
        return not self.holders and self.available == self.size

    def take(self) -> int:
        """Its holder writes each part before reading it, so nothing needs clearing."""
        if self._free:
            block = self._free.pop()
        elif self.touched < self.size and len(self._idle) <= self._spare:
            block = self._first + self.touched
            self.touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self.prefixes.remove(block)
        return self.hold(block)

    def hold(self, block: int) -> int:
        self._idle.pop(block, None)
        self.holders[block] += 1
        return block

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            del self.holders[block]
            if block in self.prefixes:
                self._idle[block] = None
            else:
                self._free.append(block)

    def find(self, name: int) -> int | None:
        """The block that is listed for the text of this name."""
        entry = self.prefixes.find((name, ()))
        return entry and entry.block

    def list(self, name: int, block: int) -> None:
        self.prefixes.add((name, ()), block)

    def unlist(self, name: int) -> None:
        if (block := self.find(name)) is not None:
            self.prefixes.remove(block)
