"""Parquet, in which a Parquet input's columns are copied as Arrow holds them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from engine.batch.input.entry import Entry
from engine.batch.table.rows import Column, TableRow, valid_utf8
from engine.text.messages import map_texts

_ROW_GROUP = 4096


def write(path: Path, columns: list[Column], rows: Iterable[TableRow], source: Any) -> None:
    """`source` is the Arrow schema of a Parquet input."""
    import pyarrow as pa
    import pyarrow.parquet

    copied = [*map(source.field, range(len(source)))] if source else []
    fields = [each.with_name(column.name) for each, column in zip(copied, columns, strict=False)]
    added = [(column, column.type.arrow_type()) for column in columns[len(copied) :]]
    fields += [pa.field(name_of(column), kind or pa.string()) for column, kind in added]
    schema, rows = pa.schema(fields, _for_pandas(source)), iter(rows)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while group := [*islice(rows, _ROW_GROUP)]:
            arrays = _copies([row.entry for row in group]) if copied else []
            arrays += [_array([*map(column.value, group)], kind) for column, kind in added]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def name_of(column: Column) -> str:
    return valid_utf8(column.name)


def column_names(path: Path) -> list[str]:
    import pyarrow.parquet

    with suppress(pyarrow.ArrowException):
        return list(pyarrow.parquet.read_schema(path).names)
    return []


def _for_pandas(source: Any) -> dict[str, str]:
    """Its index and its own types. The input's column names may have been numbers; ours are not."""
    with suppress(AttributeError, TypeError, ValueError):
        return {"pandas": json.dumps(source.pandas_metadata | {"column_indexes": []})}
    return {}


def _copies(entries: list[Entry]) -> list[Any]:
    import pyarrow as pa

    slices = [batch.slice(at, 1) for batch, at in filter(None, (each.arrow for each in entries))]
    return list(pa.Table.from_batches(slices).combine_chunks().columns)


def _array(values: list[Any], kind: Any) -> Any:
    """Values that no type holds become JSON text."""
    import pyarrow as pa

    if kind is None:
        values = [None if x is None else json.dumps(x, ensure_ascii=False) for x in values]
    try:
        return pa.array(values, kind or pa.string())
    except UnicodeEncodeError:
        return pa.array(map_texts(valid_utf8, values), kind or pa.string())
