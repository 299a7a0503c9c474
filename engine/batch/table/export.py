"""Checks where a table goes before the job, and writes it whole or not at all after it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType

from engine.batch.input.rows import RowReader
from engine.batch.table import csv_file, parquet_file
from engine.batch.table.rows import OWN, Column, find_columns, table_rows
from engine.errors import InputError, require_extra, warn
from engine.options.call import Call
from engine.system.streams import check_output, is_stream


def check_table(path: Path, sources: list[str], output: str) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--table {path} must end in .csv or .parquet")
    if not _is_csv(path):
        require_extra("parquet", "pyarrow", f"--table {path}")
    check_output("--table", path, sources, [_unfinished(path)])
    if is_stream(str(path)) or path.resolve() == Path(output).resolve():
        raise InputError(f"--table {path} must be a file of its own")
    has_content = path.exists() and path.stat().st_size
    if has_content and "finish_reason" not in _kind(path).column_names(path):
        raise InputError(
            f"--table {path} exists, and is no job's table; remove it, or name another"
        )


def foresee_table(call: Call, reader: RowReader) -> None:
    """Only a warning, since a row may yet bring the column."""
    path, columns = Path(str(call.job.table)), find_columns([], reader.names, call.sampling, OWN)
    if not call.job.overwrite and (lost := _lost_columns(path, columns)):
        warn(
            f"--table {path} has the column {min(lost)!r:.80}, which the new table seems to "
            "lack; move that file away before the job ends"
        )


def write_table(call: Call, reader: RowReader, records: Callable[[], Iterable[bytes]]) -> None:
    """The rows are read twice, since any of them may bring a new column."""
    path, shard = Path(str(call.job.table)), call.job.rows
    target, new = path.resolve(), _unfinished(path)
    rows = table_rows(reader, shard, records())
    columns = find_columns(rows, reader.header, call.sampling)
    rows = table_rows(reader, shard, records())
    output = call.command.output
    kept = f"; {output} has the results, and the same command tries again" * (not is_stream(output))
    try:
        if not call.job.overwrite and (lost := _lost_columns(path, columns)):
            raise InputError(
                f"--table {path} has the column {min(lost)!r:.80}, which the new table would "
                f"lose, so move that file away{kept}"
            )
        if _is_csv(path):
            csv_file.write(new, columns, rows)
        else:
            parquet_file.write(new, columns, rows, reader.arrow_schema)
        with new.open("rb") as file:
            os.fsync(file.fileno())
        new.replace(target)
    except OSError as error:
        raise InputError(f"cannot write --table {path}: {error.strerror or error}{kept}") from None
    finally:
        if new.is_file():
            new.unlink()


def _lost_columns(path: Path, columns: list[Column]) -> set[str]:
    """Those that only an earlier table has: someone may have added notes."""
    kind = _kind(path)
    earlier = kind.column_names(path) if path.exists() else []
    return {*earlier} - {*map(kind.name_of, columns)}


def _kind(path: Path) -> ModuleType:
    return csv_file if _is_csv(path) else parquet_file


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _unfinished(path: Path) -> Path:
    return Path(f"{path.resolve()}.new")
