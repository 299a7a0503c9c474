"""Which block holds the keys and values of which tokens."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

# The name of all the text before a block, and the block's own tokens. Names are never used twice
# and tokens are compared whole, so an equal key means an equal text.
Key = tuple[Hashable, tuple[int, ...]]
NO_TEXT = 0


class Entry(NamedTuple):
    block: int
    name: int  # of the text up to this block's end


class PrefixCache:
    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}
        self._keys: dict[int, Key] = {}
        self._names = itertools.count(NO_TEXT + 1)

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def find(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def add(self, key: Key, block: int) -> Entry:
        """If two sequences computed the same text, the first one's block stays."""
        if key not in self._entries:
            self._keys[block] = key
            self._entries[key] = Entry(block, next(self._names))
        return self._entries[key]

    def remove(self, block: int) -> None:
        """The blocks that continue its text can no longer be found either."""
        if block in self._keys:
            self._entries.pop(self._keys[block], None)
            del self._keys[block]
