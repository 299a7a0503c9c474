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
_GAP = re.compile(r"[\s,\ufeff]++")
_STRING = r'"(?:[^"\\\n]++|\\.)*+'
_FLAT = r'[^"\[\]{}]'
# Neither matches a string that the buffer cuts off. One that a line's end cuts off ends there.
_TO_BRACKETS = re.compile(
    rf'(?:{_FLAT}++|{_STRING}(?:"|\\?\n)|[\[{{]{_FLAT}*+[\]}}])*+(?:([\[{{]+)|[\]}}])'
)
_SCALAR = re.compile(rf'\]|(?:[^",\]\n]++|{_STRING}(?:"|\\?(?=\n)))++(?=[,\]\n])')


def read_json_array(source: Source) -> Iterator[Entry]:
    """An item is cut out by its brackets before it is parsed, so a bad one spoils no other."""
    numbers, line, array_line, suspect = itertools.count(1), source.first_number, None, None
    text, at, has_ended = "", 0, False
    while at < len(text) or not has_ended:
        mark, closing = text[at : at + 1], "]" if array_line else "["
        if gap := _GAP.match(text, at):
            end = gap.end()
        elif mark == closing:
            array_line, end = None if array_line else line, at + 1
        elif end := _item_end(text, at):
            place, item = f"line {line}, item {next(numbers)}", text[at:end]
            fields = f'{{"prompt": {item}}}' if array_line and mark == '"' else item
            entry = json_entry(place, fields, source.fault(item), "a JSON object")
            suspect = place if entry.error else None
            yield entry
        elif has_ended or len(text) - at > MAX_ROW:
            cause = _NEVER_CLOSED if has_ended else f"{_NEVER_CLOSED}, or {TOO_LONG}"
            raise InputError(f"line {line}, item {next(numbers)}: {cause}")
        else:  # doubling what is left scans a long item only a few times
            more = source.read(max(_CHUNK, min(len(text) - at, MAX_ROW + 1 + at - len(text))))
            text, at, has_ended = text[at:] + (more or "\n"), 0, not more
        line, at = line + text.count("\n", at, end), end
    if suspect and array_line:
        raise InputError(f"{suspect}: {_NEVER_CLOSED}")  # it took the array's bracket for its own
    if array_line:
        raise InputError(f"line {array_line}: the array is never closed; is the file cut short?")


def _item_end(text: str, start: int) -> int:
    """0 if the text ends first."""
    if not text.startswith(("[", "{"), start):
        return found.end() if (found := _SCALAR.match(text, start)) else 0
    end, depth = start + 1, 1
    while depth and (found := _TO_BRACKETS.match(text, end)):
        end, depth = found.end(), depth + (len(found[1]) if found[1] else -1)
    return 0 if depth else end
