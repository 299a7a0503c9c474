"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from engine.batch.input.columns import Columns
from engine.batch.input.entry import MAX_ROW, TOO_LONG, Entry, Reading, typed_entry
from engine.batch.input.parquet_pages import page_sizes
from engine.errors import InputError, one_line, require_extra

_BATCH = 128
_MAX_PAGES = 2**28  # bytes; writers aim at 2**20 for one


def read_parquet(file: IO[bytes], columns: Columns) -> Reading:
    require_extra("parquet", "pyarrow", "Parquet")
    import pyarrow.parquet

    with _damage_reported():
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = columns.distinct(table.schema_arrow.names)
    return Reading(_entries(file, table, names), names, arrow_schema=table.schema_arrow)


def _entries(file: IO[bytes], table: Any, names: list[str]) -> Iterator[Entry]:
    number = 0
    with _damage_reported():
        for group, pages in enumerate(page_sizes(file)):
            if pages > _MAX_PAGES:
                raise InputError(
                    f"the row group from row {number + 1} is too large, or a row of it too long: "
                    f"a page of each column may hold {_MAX_PAGES:,} bytes together"
                )
            # Each row may be as large as a page, whose values a dictionary repeats.
            size = min(_BATCH, _MAX_PAGES // max(pages, 1))
            for batch in table.iter_batches(size, [group], use_threads=False):
                is_large = batch.nbytes > MAX_ROW
                for at, values in enumerate(zip(*map(_values, batch.columns), strict=True)):
                    number += 1
                    if is_large and sum(len(str(value)) for value in values) > MAX_ROW:
                        entry = Entry(f"row {number}", error=TOO_LONG)
                    else:
                        entry = typed_entry(f"row {number}", dict(zip(names, values, strict=True)))
                    entry.arrow = batch, at
                    yield entry


def _values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # a time that Python's types cannot hold
        return list(column.cast("string").to_pylist())


@contextmanager
def _damage_reported() -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot be read as Parquet: {one_line(error)}") from None
