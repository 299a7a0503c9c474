"""The kinds of value that an option can hold."""

import json
import math
import numbers
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from os import PathLike, fspath
from typing import Any


class Kind(ABC):
    metavar = "TEXT"

    @abstractmethod
    def check(self, value: Any) -> Any:
        """The value in its stored form. A ValueError's text completes "<option> ..."."""

    def parse(self, text: str) -> Any:
        """The value that a flag or YAML scalar spells; if none, the text, for `check` to refuse."""
        return text

    def names_file(self, text: str) -> bool:
        """Whether this text of a flag or a config is the path of the value, and not the value."""
        return False


def refusal(expected: str, value: object) -> ValueError:
    return ValueError(f"must be {expected}, not {reprlib.repr(value)}")


def none_or(text: str) -> str | None:
    return None if text.lower() in ("none", "null") else text


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@dataclass(frozen=True)
class Number(Kind):
    low: float
    high: float = math.inf
    metavar = "X"

    def check(self, value: Any) -> float:
        # Converted first, since NumPy would round the bounds to a narrow float's own type.
        with suppress(OverflowError):
            if _is_number(value) and math.isfinite(value) and self.low <= float(value) <= self.high:
                return float(value)
        if self.high == math.inf:
            raise refusal(f"a finite number, {self.low:g} or more", value)
        raise refusal(f"a number from {self.low:g} to {self.high:g}", value)

    def parse(self, text: str) -> Any:
        try:
            return float(text)
        except ValueError:
            return text


@dataclass(frozen=True)
class Integer(Kind):
    low: int
    high: float = math.inf
    metavar = "N"

    def check(self, value: Any) -> int:
        # A table with empty cells exports its whole numbers as 5.0.
        is_whole_float = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        is_whole = is_whole_float or (_is_number(value) and isinstance(value, numbers.Integral))
        if is_whole and self.low <= int(value) <= self.high:
            return int(value)
        if self.high == math.inf:
            raise refusal(f"a whole number, {self.low} or more", value)
        raise refusal(f"a whole number from {self.low} to {self.high}", value)

    def parse(self, text: str) -> Any:
        try:
            return int(text)
        except ValueError:
            return none_or(text)


@dataclass(frozen=True)
class AutoOr(Kind):
    number: Integer
    metavar = "{auto,N}"

    def check(self, value: Any) -> int | str:
        if isinstance(value, str) and value == "auto":
            return value
        try:
            return self.number.check(value)
        except ValueError as error:
            raise ValueError(str(error).replace("must be", "must be auto or", 1)) from None

    def parse(self, text: str) -> Any:
        return self.number.parse(text)


class Boolean(Kind):
    def check(self, value: Any) -> bool:
        if isinstance(value, bool):
            return value
        raise refusal("true or false", value)

    def parse(self, text: str) -> Any:
        words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
        return words.get(text.lower(), text)


@dataclass(frozen=True)
class Text(Kind):
    metavar: str = "TEXT"
    may_be_empty: bool = False
    longest: float = math.inf

    def check(self, value: Any) -> str:
        text = fspath(value) if isinstance(value, PathLike) else value
        if isinstance(text, str) and len(text) > self.longest:
            raise ValueError(f"may hold {self.longest:,} characters at most")
        if isinstance(text, str) and (text or self.may_be_empty):
            return text
        raise refusal("text" if self.may_be_empty else "text that is not empty", value)


class Choice(Kind):
    def __init__(self, *words: str) -> None:
        self.words = words
        self.metavar = "{" + ",".join(words) + "}"

    def check(self, value: Any) -> str:
        word = str(value).removeprefix("torch.")  # so that torch.float16 names itself
        if word in self.words:
            return word
        raise refusal("one of " + ", ".join(self.words), value)


class Device(Kind):
    metavar = "{auto,cpu,cuda,cuda:N}"

    def check(self, value: Any) -> str:
        if re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", str(value)):
            return str(value)
        raise refusal("auto, cpu, cuda or cuda:N", value)


class _Checked(tuple[Any, ...]):
    """Remembers the kind that it passed, so that `replace` does not read a long list again."""

    kind: Kind | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


@dataclass(frozen=True)
class ListOf(Kind):
    """Stored as a tuple. A lone value is a list of one."""

    item: Kind
    may_be_empty: bool = True
    most: int | None = None

    def check(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, _Checked) and value.kind is self:
            return value
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None:
            value = ()
        elif isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            value = (value,)
        try:
            items = _Checked(map(self.item.check, islice(value, self.most and self.most + 1)))
        except ValueError as error:
            raise ValueError(f"has a bad entry: each {error}") from None
        if not items and not self.may_be_empty:
            raise ValueError("must not be empty")
        if self.most and len(items) > self.most:
            raise ValueError(f"may have {self.most:,} entries at most")
        items.kind = self
        return items

    def parse(self, text: str) -> Any:
        return self.item.parse(text)


@dataclass(frozen=True)
class IdMap(Kind):
    """Token ids to numbers. An id may come as text, since JSON has no other keys."""

    key: Kind
    item: Kind
    metavar = "JSON"

    def check(self, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping):
            raise refusal('a mapping of token ids to numbers, such as {"198": -5}', value)
        checked = {}
        for key, item in value.items():
            try:
                token_id = self.key.check(self.key.parse(key) if isinstance(key, str) else key)
            except ValueError as error:
                raise ValueError(f"has a bad token id: each {error}") from None
            try:
                checked[token_id] = self.item.check(item)
            except ValueError as error:
                raise ValueError(f"for token {token_id} {error}") from None
        return checked

    def parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return none_or(text)
