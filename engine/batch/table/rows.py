"""A job's rows beside their outputs, and the columns that those need."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from engine.batch.column_names import free_name
from engine.batch.input.entry import Entry
from engine.batch.input.rows import RowReader
from engine.batch.output.records import outputs_of
from engine.batch.table.value_types import ValueType
from engine.errors import warn
from engine.options.sampling import SamplingParams

MOST_FIELDS = 1000  # columns for labels and JSON fields, of which each row may have its own
_ALWAYS = ("text", "finish_reason", "error")
OWN = (*_ALWAYS, "sample", "reasoning", "tool_calls")  # the rest only where a row has a value
_EXAMPLES = {"number": 0.5, "integer": 0, "boolean": True}


class TableRow(NamedTuple):
    entry: Entry
    output: dict[str, Any]  # by the names above
    fields: dict[str, Any]  # the labels' shares, or the answer's JSON fields


class Column(NamedTuple):
    name: str
    part: Callable[[TableRow], dict[str, Any]]
    key: str
    type: ValueType

    def value(self, row: TableRow) -> Any:
        return self.part(row).get(self.key)


def valid_utf8(text: str) -> str:
    """UTF-8 has no lone surrogate, so that is spelled out."""
    return text.encode(errors="backslashreplace").decode()


def table_rows(reader: RowReader, shard: slice, records: Iterable[bytes]) -> Iterator[TableRow]:
    for entry, line in zip(reader.entries(shard), records, strict=True):
        outputs = outputs_of(json.loads(line))
        may_be_json = any("{" in output["text"] for output in outputs)  # a row is slow to make
        has_schema = may_be_json and reader.row_of(entry).params.json_schema
        for index, output in enumerate(outputs):
            fields = output.get("label_probs") or {}
            if has_schema:
                with suppress(ValueError, TypeError, RecursionError):  # it was cut, or is no object
                    fields = {**json.loads(output["text"])}
            calls = output.get("tool_calls") or None
            own = {"sample": index, "tool_calls": calls and json.dumps(calls, ensure_ascii=False)}
            yield TableRow(entry, output | own, fields)


def find_columns(
    rows: Iterable[TableRow],
    header: Iterable[str],
    params: SamplingParams,
    own: Iterable[str] = _ALWAYS,
) -> list[Column]:
    """The job's own labels or properties have a column even if no row gave them a value."""
    properties = json.loads(str(params.json_schema or "{}")).get("properties", {})
    given, ours, fields = (
        defaultdict(ValueType, {key: ValueType() for key in keys})
        for keys in (header, own, params.labels or properties)
    )
    for key, found in fields.items():  # so that the tables of all shards have the same types
        declared = properties.get(key, {"type": "number"})
        found.add(_EXAMPLES.get(str(declared.get("type"))) if isinstance(declared, dict) else None)
    has_too_many = False
    for row in rows:
        for key, value in row.entry.fields.items():
            given[key].add(value)
        for key in OWN:
            if value := row.output.get(key):
                ours[key].add(value)
        for key, value in row.fields.items():
            if key in fields or len(fields) < MOST_FIELDS:
                fields[key].add(value)
            else:
                has_too_many = True
    if has_too_many:
        warn(f"only the first {MOST_FIELDS:,} labels or fields have a column; the records have all")
    columns: dict[str, Column] = {}
    for part, types in {"entry.fields": given, "output": ours, "fields": fields}.items():
        for key, found in types.items():
            name = free_name(key, columns)
            columns[name] = Column(name, attrgetter(part), key, found)
    return [*columns.values()]
