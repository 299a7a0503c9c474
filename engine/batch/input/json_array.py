"""JSON whose rows are not lines: an array, or indented objects one after another."""

import itertools
import re
from collections.abc import Iterator

from engine.batch.input.entry import MAX_ROW, TOO_LONG, Entry
from engine.batch.input.lines import json_entry
from engine.batch.input.source import Source
from engine.errors import InputError

_CHUNK = 2**16
_NEVER_CLOSED = "a bracket or quote is never closed"
_GAP = re.compile(r"[\s,\ufeff]*+")
_STRING = r'"(?:[^"\\\n]++|\\.)*+'
_FLAT = r'[^"\[\]{}]'
# Neither matches a string that the buffer cuts off. One that a line's end cuts off ends there.
_TO_BRACKETS = re.compile(
    rf'(?:{_FLAT}++|{_STRING}(?:"|\\?\n)|[\[{{]{_FLAT}*+[\]}}])*+(?:([\[{{]+)|[\]}}])'
)
_SCALAR = re.compile(rf'(?:[^",\]\n]++|{_STRING}(?:"|\\?(?=\n)))++(?=[,\]\n])')


def read_json_array(source: Source) -> Iterator[Entry]:
    """An item is cut out by its brackets before it is parsed, so a bad one spoils no other."""
    buffer = _Buffer(source)
    numbers = itertools.count(1)
    array_line = suspect = None
    while mark := buffer.next_mark():
        if mark == ("]" if array_line else "["):
            array_line = None if array_line else buffer.line
            buffer.take(1)
            continue
        place = f"line {buffer.line}, item {next(numbers)}"
        text = buffer.take(buffer.item_length(place))
        fault = source.fault(text)
        if array_line and mark == '"':
            text = f'{{"prompt": {text}}}'
        entry = json_entry(place, text, fault, "a JSON object")
        suspect = place if entry.error else None
        yield entry
    if suspect and array_line:
        raise InputError(f"{suspect}: {_NEVER_CLOSED}")  # it took the array's bracket for its own
    if array_line:
        raise InputError(f"line {array_line}: the array is never closed; is the file cut short?")


class _Buffer:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._text = ""
        self._at = 0
        self._has_ended = False
        self.line = source.first_number

    def take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._at += length
        self.line += taken.count("\n")
        return taken

    def next_mark(self) -> str:
        """The first character after any spaces and commas, or nothing at the end."""
        while True:
            if gap := _GAP.match(self._text, self._at):
                self.take(gap.end() - self._at)
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def item_length(self, place: str) -> int:
        if self._text[self._at] == "]":
            return 1
        length = depth = int(self._text[self._at] in "[{")
        pattern = _TO_BRACKETS if depth else _SCALAR
        while True:
            while found := pattern.match(self._text, self._at + length):
                length = found.end() - self._at
                if depth:
                    depth += len(found[1]) if found[1] else -1
                if not depth:
                    return length
            if len(self._text) - self._at > MAX_ROW:
                raise InputError(f"{place}: {_NEVER_CLOSED}, or {TOO_LONG}")
            if not self._grow():
                raise InputError(f"{place}: {_NEVER_CLOSED}")

    def _grow(self) -> bool:
        """Doubles what is left, so that a long string is scanned only a few times."""
        if self._has_ended:
            return False
        rest = self._text[self._at :]
        more = self._source.read(max(_CHUNK, min(len(rest), MAX_ROW + 1 - len(rest))))
        self._has_ended = not more
        self._text, self._at = rest + (more or "\n"), 0
        return True
