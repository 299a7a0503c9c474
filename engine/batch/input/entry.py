"""What the readers give, and the limits that all of them keep."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.batch.strict_json import plain
from engine.errors import InputError

MAX_ROW = 2**24  # characters; a prompt of a million tokens has about a quarter of that
TOO_LONG = f"the row is too long: the limit is {MAX_ROW:,} characters"


@dataclass(slots=True)
class Entry:
    place: str
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    is_cells: bool = False  # a table's cells, where text has to stand for every type
    is_typed: bool = False  # from Arrow, where a nested value has the keys of all rows
    warning: str | None = None  # about how it was read
    new_header: str | None = None  # the place of the first header above it that differs
    arrow: tuple[Any, int] | None = None  # its Parquet batch, and its row in that


def typed_entry(place: str, fields: Mapping[str, Any]) -> Entry:
    """A row of Arrow's, NumPy's or pandas' values, where NaN is a way to say "not set"."""
    try:
        return Entry(place, plain(fields, keep_infinity=True), is_typed=True)
    except InputError as error:
        return Entry(place, error=str(error))


class Reading(NamedTuple):
    entries: Iterator[Entry]
    header: Sequence[str] | None = None  # none where each row names its own fields
    warning: str | None = None  # a choice of the reader's that the user should hear of
    arrow_schema: Any = None
