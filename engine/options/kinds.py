"""The kinds of value that an option can hold."""

import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any

from engine.errors import InputError

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Kind:
    stores: type  # `object` is any JSON, as text
    metavar: str
    expected: str  # completes "<option> must be"
    convert: Callable[[Any], Any]  # to the stored form; a bad value gives None, or raises
    read: Callable[[str], Any] = str  # the value that a flag or a YAML scalar spells
    names_file: Callable[[str], bool] = lambda _: False  # whether such text is the value's path
    item: "Kind | None" = None  # of a list or a mapping

    def check(self, value: Any, lead: str) -> Any:
        """A refusal starts with `lead`."""
        try:
            stored = self.convert(value)
        except InputError as error:
            raise InputError(f"{lead} {error}") from None
        except (ValueError, TypeError, LookupError, OverflowError):
            stored = None
        if stored is None:
            raise InputError(f"{lead} must be {self.expected}, not {reprlib.repr(value)}")
        return stored

    def parse(self, text: str) -> Any:
        """Text that spells no value is left for `check` to refuse."""
        try:
            return self.read(text)
        except (ValueError, LookupError, RecursionError):
            return text


def or_none(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() in ("none", "null") else read(text)


def _is(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def boolean() -> Kind:
    def convert(value: Any) -> bool | None:
        return value if type(value) is bool else None

    return Kind(bool, "", "true or false", convert, lambda text: _BOOLEANS[text.lower()])


def number(low: float, high: float = math.inf) -> Kind:
    def convert(value: Any) -> float | None:
        is_finite = _is(Real, value) and math.isfinite(value)
        return float(value) if is_finite and low <= float(value) <= high else None

    bounded, unbounded = f"a number from {low:g} to {high:g}", f"a finite number, {low:g} or more"
    return Kind(float, "X", bounded if high < math.inf else unbounded, convert, float)


def integer(low: int, high: float = math.inf) -> Kind:
    def convert(value: Any) -> int | None:
        # A table with empty cells exports its whole numbers as 5.0.
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        is_whole = is_whole or _is(Integral, value)
        return int(value) if is_whole and low <= int(value) <= high else None

    bounds = f" from {low} to {high}" if high < math.inf else f", {low} or more"
    return Kind(int, "N", f"a whole number{bounds}", convert, or_none(int))


def text(metavar: str = "TEXT", may_be_empty: bool = False, longest: float = math.inf) -> Kind:
    def convert(value: Any) -> str | None:
        value = fspath(value) if isinstance(value, PathLike) else value
        if isinstance(value, str) and len(value) > longest:
            raise InputError(f"may hold {longest:,} characters at most")
        return value if isinstance(value, str) and (value or may_be_empty) else None

    return Kind(str, metavar, "text" if may_be_empty else "text that is not empty", convert)


def matching(metavar: str, expected: str, pattern: str) -> Kind:
    def convert(value: Any) -> str | None:
        word = str(value).removeprefix("torch.")  # so that torch.float16 names itself
        return word if re.fullmatch(pattern, word) else None

    return Kind(str, metavar, expected, convert)


def choice(*words: str) -> Kind:
    return matching("{" + ",".join(words) + "}", f"one of {', '.join(words)}", "|".join(words))


def list_of(item: Kind, may_be_empty: bool = True, most: int | None = None) -> Kind:
    """Stored as a tuple. A lone value is a list of one."""

    def convert(value: Any) -> tuple[Any, ...]:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            value = () if value is None else (value,)
        items = [item.check(x, "has a bad entry: each") for x in islice(value, most and most + 1)]
        if not items and not may_be_empty:
            raise InputError("must not be empty")
        if most and len(items) > most:
            raise InputError(f"may have {most:,} entries at most")
        return tuple(items)

    return Kind(tuple, item.metavar, "a list", convert, item.read, item=item)


def label_list() -> Kind:
    texts = list_of(text(longest=4096), most=1000)

    def convert(value: Any) -> tuple[str, ...]:
        labels: tuple[str, ...] = texts.convert(value)
        if len(labels) < 2:
            raise InputError(f"must have two entries or more, not {reprlib.repr([*labels])}")
        if len({*labels}) < len(labels):
            raise InputError(f"has {Counter(labels).most_common(1)[0][0]!r:.80} more than once")
        return labels

    return replace(texts, convert=convert)


def id_map(key: Kind, item: Kind) -> Kind:
    """An id may come as text, since JSON has no other keys."""

    def convert(value: Any) -> dict[int, float] | None:
        if not isinstance(value, Mapping):
            return None
        keys = (key.parse(each) if isinstance(each, str) else each for each in value)
        ids = (key.check(each, "has a bad token id: each") for each in keys)
        return {
            n: item.check(x, f"for token {n}") for n, x in zip(ids, value.values(), strict=True)
        }

    expected = 'a mapping of token ids to numbers, such as {"198": -5}'
    return Kind(dict, "JSON", expected, convert, or_none(json.loads), item=item)
