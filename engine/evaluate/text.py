"""A file that is one text."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from engine.batch.input.source import decoded, errors_named, open_input, unzipped, valid_lines
from engine.errors import InputError

MAX_CHARACTERS = 2**24  # tokenizing this many at once takes gigabytes
_SEAM = 64  # more tokens than a cut can change
_FIRST_PIECE = 2**16  # characters


class Text:
    def __init__(self, path: str, encoding: str | None) -> None:
        with ExitStack() as stack:
            self.name, file = open_input(path, stack)
            self._encoding = encoding
            with errors_named(self.name, encoding):
                self._file = decoded(*unzipped(file), encoding)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def tokens(self, encode: Callable[[str], list[int]], limit: int | None) -> list[int]:
        """The first `limit` of the whole text's tokens. It reads little more than those."""
        text, size = "", MAX_CHARACTERS + 1 if limit is None else _FIRST_PIECE
        with errors_named(self.name, self._encoding):
            while True:
                text += self._file.read(size - len(text))
                if len(text) > MAX_CHARACTERS:
                    raise InputError(
                        f"more than {MAX_CHARACTERS:,} characters would be scored; "
                        "split the file, or give a --limit that ends before that"
                    )
                token_ids = encode(valid_lines(text, self._file.encoding).removeprefix("\ufeff"))
                if len(text) < size or (limit and len(token_ids) >= limit + _SEAM):
                    return token_ids[:limit]
                size = min(2 * size, MAX_CHARACTERS + 1)
