"""A setting that a row gives as text, as spreadsheets and people write it."""

import re
import unicodedata
from contextlib import suppress
from typing import Any

from engine.batch.input.lines import parse_json
from engine.errors import InputError, restated
from engine.options.declare import Option
from engine.options.kinds import Kind

NOT_SET = object()

_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,'’\s])\d{3}(\1\d{3})*")  # noqa: RUF001
_SIGNS = str.maketrans(",\N{MINUS SIGN}", ".-")
_PYTHON_LIST = re.compile(r"""\[\s*['"].*['"]\s*,?\s*\]""", re.DOTALL)


def read_setting(option: Option, value: Any, is_cell: bool, decimal_comma: bool | None) -> Any:
    """The value for `option.check`, or NOT_SET."""
    if value is None or value == "":
        return NOT_SET
    kind = option.kind
    if kind.stores is dict and (isinstance(value, dict) or value == []):
        # Arrow gives each row the keys of all rows, and an empty map as a list.
        return {key: item for key, item in dict(value).items() if item is not None}
    if not isinstance(value, str):
        return value
    text = value.strip()
    with restated(f"{option.name}: "):
        if kind.item and kind.item.stores is str:
            return _texts(value) if is_cell else value
        if kind.stores is str:
            return value
        if text.lower() in ("", "null") or (text.lower() == "none" and not option.nullable):
            return NOT_SET
        return _parse(kind, text, decimal_comma)


def _texts(cell: str) -> Any:
    """A JSON list of texts, or else one text, which may well be [INST] or [1]."""
    if cell.lstrip().startswith("["):
        with suppress(InputError):
            items = parse_json(cell)
            if len(items) > 1 or all(isinstance(item, str) for item in items):
                return items
    if _PYTHON_LIST.fullmatch(cell.strip()):
        raise InputError('a list in a cell must be JSON, as in ["a", "b"]')
    return cell


def _parse(kind: Kind, text: str, decimal_comma: bool | None) -> Any:
    if kind.item and text.startswith(("[", "{")):
        return parse_json(text)
    if kind.stores is bool:
        return kind.parse({"1": "true", "0": "false"}.get(text, text))
    if kind.stores is int:
        return _whole_number(kind, text, decimal_comma)
    return _fraction(text) if kind.stores is float else kind.parse(text)


def _whole_number(kind: Kind, text: str, decimal_comma: bool | None) -> Any:
    if grouped := _THOUSANDS.fullmatch(text):
        mark = grouped[1]
        may_be_decimal = mark in ".," and not grouped[2]
        if may_be_decimal and decimal_comma is None:
            raise InputError(
                f"{text} may have a decimal mark or a thousands mark; "
                "give --decimal-comma or --no-decimal-comma"
            )
        if not may_be_decimal or (mark == ",") != decimal_comma:
            text = text.replace(mark, "")
    value = kind.parse(text)
    return _fraction(text) if isinstance(value, str) else value


def _fraction(text: str) -> float | str:
    """No fraction among the settings runs to thousands, so a comma is a decimal mark."""
    try:
        return float(unicodedata.normalize("NFKC", text).translate(_SIGNS))
    except ValueError:
        return text
