"""One index over the latest tokens of all texts, which drafts what most often came next.

csrc/lookup/suffix_index.h does the work, in memory that the objects here own.
"""

import ctypes
import mmap
import struct
from dataclasses import dataclass

from engine.system.native import lookup_library

CAPACITY = 1 << 20  # tokens, at 48 bytes each
MAX_CAPACITY = 1 << 25  # its bytes must fit a C int
MAX_DRAFT = 64


@dataclass(slots=True, eq=False)
class Text:
    """One sequence's place in the index that made it, and its last draft."""

    state: ctypes.Array[ctypes.c_uint64]
    length: int = 0


class SuffixIndex:
    """Holds the last `capacity` tokens, rounded up to a power of two."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        if not 1 <= capacity <= MAX_CAPACITY:
            raise ValueError(f"capacity must be from 1 to {MAX_CAPACITY}, not {capacity}")
        capacity = 1 << (capacity - 1).bit_length()
        self._library = library = lookup_library()
        # A page takes memory only once it is written. A forked process gets a copy of its own.
        pages = mmap.mmap(-1, library.tokenrace_index_bytes(capacity), flags=mmap.MAP_PRIVATE)
        self._index = ctypes.byref(ctypes.c_char.from_buffer(pages))
        library.tokenrace_index_init(self._index, capacity)
        self._text_state = ctypes.c_uint64 * (library.tokenrace_text_bytes() // 8)
        self._token_ids = (ctypes.c_uint32 * MAX_DRAFT)()
        self._chances = (ctypes.c_float * MAX_DRAFT)()

    def text(self) -> Text:
        return Text(self._text_state())

    def extend(self, text: Text, token_ids: list[int]) -> None:
        """Adds what the text lacks of its whole list, and scores its last draft against that."""
        if new := token_ids[text.length :]:
            packed = struct.pack(f"{len(new)}I", *new)
            self._library.tokenrace_index_extend(self._index, text.state, packed, len(new))
            text.length = len(token_ids)

    def draft(self, text: Text, most: int) -> tuple[list[int], list[float]]:
        """Up to `most` tokens, and for each the chance that it and all before it are right."""
        count = self._library.tokenrace_index_draft(
            self._index, text.state, min(most, MAX_DRAFT), self._token_ids, self._chances
        )
        return self._token_ids[:count], self._chances[:count]
