"""The formats with a row a line: JSON Lines and plain text."""

import json
from collections.abc import Iterator
from typing import Any

from engine.batch.input.entry import Entry
from engine.batch.input.source import Source
from engine.batch.strict_json import TOO_DEEP
from engine.errors import InputError
from engine.options.json_kinds import MAX_DEPTH, is_too_deep


def read_text(source: Source) -> Iterator[Entry]:
    for number, line, fault in _filled_lines(source):
        source.check_encoding(number, line)
        yield Entry(f"line {number}", {} if fault else {"prompt": line}, fault)


def read_json_lines(source: Source) -> Iterator[Entry]:
    for number, line, fault in _filled_lines(source):
        yield json_entry(f"line {number}", line, fault, "one JSON object a line")


def json_entry(place: str, text: str, fault: str | None, expected: str) -> Entry:
    try:
        fields = None if fault else parse_json(text)
    except InputError as error:
        return Entry(place, error=str(error))
    if isinstance(fields, dict):
        return Entry(place, fields)
    return Entry(place, error=fault or f'expected {expected}, such as {{"prompt": "Once upon"}}')


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise InputError(f"not valid JSON: {cause} (character {error.pos + 1})") from None
    except ValueError:
        raise InputError("not valid JSON: a number has thousands of digits") from None
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        raise InputError(TOO_DEEP)
    return value


def _filled_lines(source: Source) -> Iterator[tuple[int, str, str | None]]:
    for number, line in source.lines():
        fault = source.fault(line)
        line = line.removeprefix("\ufeff").removesuffix("\n")  # joined files keep their BOMs
        if fault or line.strip():
            yield number, line, fault
