"""CSV that a spreadsheet opens as it is: with a BOM, and with no cell that runs."""

import csv
import io
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.batch.table.rows import Column, TableRow, valid_utf8

_FORMULA = re.compile(r"\s*[-+=@\uff0b\uff0d\uff1d\uff20]\s*\S")  # full-width signs count too
_NUMBER = re.compile(r"\s*[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*")
_LONGEST_HEADER = 2**20


def write(path: Path, columns: list[Column], rows: Iterable[TableRow]) -> None:
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(name_of, columns))
        writer.writerows([_cell(column.value(row)) for column in columns] for row in rows)


def name_of(column: Column) -> str:
    return valid_utf8(_cell(column.name))


def column_names(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        start = io.StringIO(file.read(_LONGEST_HEADER), newline="")
    with suppress(csv.Error):
        return next(csv.reader(start), [])
    return []


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
