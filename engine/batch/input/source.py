"""From bytes to numbered lines. Nothing here seeks, so a pipe reads as a file does."""

import gzip
import io
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from engine.batch.input.entry import MAX_ROW, TOO_LONG
from engine.errors import InputError, one_line, restated

_PEEK_LINES = 100
_PIECE = 2**20
_ENDLESS = 2**31  # characters of one line that are skipped before its end is given up
_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as surrogateescape leaves it


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back. Closing it leaves that stream open."""

    def __init__(self, start: bytes, rest: io.BufferedIOBase) -> None:
        self._start, self._rest = start, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start[: len(buffer)] or self._rest.read1(len(buffer))
        self._start = self._start[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def open_input(path: str, stack: ExitStack) -> tuple[str, io.BufferedReader]:
    """Its name for messages, and its bytes."""
    if path == "-":
        if sys.stdin is None:
            raise InputError("standard input is closed")
        return "standard input", stack.enter_context(open(sys.stdin.fileno(), "rb", closefd=False))
    return path, stack.enter_context(open(path, "rb"))


def spooled(stream: io.BufferedReader, stack: ExitStack) -> io.BufferedReader:
    """A copy that can be read again."""
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.flush()
    return stack.enter_context(open(copy.fileno(), "rb", closefd=False))


@contextmanager
def errors_named(name: str, encoding: str | None) -> Iterator[None]:
    try:
        with restated(f"{name}: "):
            yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: the gzip is damaged: {one_line(error)}") from None
    except UnicodeError as error:
        encoding = getattr(error, "encoding", encoding)
        raise InputError(f"{name}: {not_valid(encoding or 'text')}") from None


def unzipped(file: io.BufferedIOBase) -> tuple[bytes, io.BufferedReader]:
    """The content's first four bytes, and all of it."""
    start = file.read(4)  # peek may give fewer from a pipe
    if start.startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=io.BufferedReader(_Rejoined(start, file)))
        start = file.read(4)
    return start, io.BufferedReader(_Rejoined(start, file))


def decoded(start: bytes, content: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    """A BOM wins over `encoding`. Bad bytes are kept, for `valid_lines` or `fault` to find."""
    detected = json.detect_encoding(start)
    codec = detected if detected in _WITH_BOM else encoding or detected
    return io.TextIOWrapper(content, codec, errors="surrogateescape")


def valid_lines(text: str, encoding: str, first_number: int = 1) -> str:
    if bad := _BAD_BYTE.search(text):
        number = first_number + text.count("\n", 0, bad.start())
        raise InputError(f"line {number}: {not_valid(encoding)}")
    return text


def read_prompt(encoding: str | None) -> str:
    """All of standard input, but for the line end with which `echo` or an editor closes it."""
    with ExitStack() as stack:
        name, file = open_input("-", stack)
        with errors_named(name, encoding):
            reader = decoded(*unzipped(file), encoding)
            if len(text := reader.read(MAX_ROW + 1)) > MAX_ROW:
                raise InputError(f"the prompt is too long: the limit is {MAX_ROW:,} characters")
            return valid_lines(text, reader.encoding).removesuffix("\n")


class Source:
    """Text whose first lines can be looked at before it is read. Every line end reads as \\n."""

    def __init__(self, start: bytes, content: io.BufferedReader, encoding: str | None) -> None:
        self._text = decoded(start, content, encoding)
        self.encoding = self._text.encoding
        self.first_number = 1  # of the first line that is not blank
        line = self._text.readline(_PIECE).removeprefix("\ufeff")
        while line.isspace() and line.endswith("\n"):
            self.first_number += 1
            line = self._text.readline(_PIECE)
        self._ahead = [line] if line else []
        self._encoding_is_proven = False

    def peek(self) -> Iterator[str]:
        """The first lines. If they are very long, the last is cut short."""
        yield from self._ahead
        while 0 < len(self._ahead) < _PEEK_LINES and self._ahead[-1].endswith("\n"):
            if not (line := self._text.readline(_PIECE - sum(map(len, self._ahead)))):
                return
            self._ahead.append(line)
            yield line

    def read(self, size: int) -> str:
        ahead, self._ahead = "".join(self._ahead), []
        return ahead or self._text.read(size)

    def lines(self) -> Iterator[tuple[int, str]]:
        """With their numbers and ends. One over the limit is cut just past it, for `fault`."""
        number = self.first_number
        while True:
            line = self._ahead.pop(0) if self._ahead else ""
            if not line.endswith("\n"):
                line += self._text.readline(MAX_ROW + 1 - len(line))
            if not line:
                return
            yield number, line
            skipped = 0
            while line and not line.endswith("\n"):
                if (skipped := skipped + len(line)) > _ENDLESS:
                    raise InputError(f"line {number}: {TOO_LONG}, and it has no end in sight")
                line = self._text.readline(_PIECE)
            number += 1

    def fault(self, row: str) -> str | None:
        """What is wrong with a row's text in any format."""
        if len(row) - row.endswith("\n") > MAX_ROW:
            return TOO_LONG
        return not_valid(self.encoding) if not row.isascii() and _BAD_BYTE.search(row) else None

    def check_encoding(self, number: int, row: str) -> None:
        """For formats that have no encoding of their own. If the first row that goes beyond ASCII
        has a bad byte, the encoding is wrong; after a good one, only that row is damaged."""
        if not self._encoding_is_proven and not row.isascii():
            valid_lines(row, self.encoding, number)
            self._encoding_is_proven = True


def not_valid(encoding: str) -> str:
    name = encoding.removesuffix("-sig").upper()
    return f"not valid {name}; name the file's encoding, as in --encoding cp1252"
