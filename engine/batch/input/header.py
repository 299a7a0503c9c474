"""Finds a table's header and delimiter, by the columns that the job needs."""

import csv
import re
from typing import Any, NamedTuple

from engine.batch.input.columns import Columns
from engine.batch.input.entry import MAX_ROW
from engine.batch.input.source import Source
from engine.errors import InputError
from engine.options.input import InputOptions

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udfff"  # no decoded text has it
_HEADER_LINES = 20  # a quoted name may hold line breaks
EXCEL_HINT = re.compile(r'"?sep=([^"])"?\s*', re.IGNORECASE)


class Line(NamedTuple):
    """One of the first lines, split as it would be if it were the header."""

    number: int
    text: str
    has_prompt: bool
    cells: list[str]
    dialect: dict[str, Any]  # for csv.reader

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def mark(self) -> str:
        return str(self.dialect["delimiter"])

    @property
    def is_spaced(self) -> bool:
        return bool(self.dialect["skipinitialspace"])


def first_lines(source: Source, options: InputOptions, columns: Columns) -> list[Line]:
    """Those that are not blank. Each takes the delimiter that shows the prompt's columns, and then
    the most columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
    texts = list(source.peek())
    hint = EXCEL_HINT.fullmatch(texts[0]) if texts else None
    given = options.delimiter or (hint and hint[1]) or "\t" * (options.input_format == "tsv")

    def split(at: int, mark: str) -> Line:
        dialect: dict[str, Any] = {
            "strict": True,
            "delimiter": mark,
            "quoting": csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE,
            # Only where the header shows that habit: a prompt's own leading space matters.
            "skipinitialspace": 0 < texts[at].count(mark) == texts[at].count(mark + " "),
        }
        try:
            cells = next(csv.reader(texts[at : at + _HEADER_LINES], **dialect), [])
        except csv.Error:
            cells = []
        return Line(source.first_number + at, texts[at], columns.has_prompt(cells), cells, dialect)

    def best(at: int) -> Line:
        splits = (split(at, mark) for mark in given or _DELIMITERS)
        line = max(splits, key=lambda each: (each.has_prompt, len(each.cells)))
        return line if given or len(line.cells) != 1 else split(at, _NO_DELIMITER)

    return [best(at) for at in range(bool(hint), len(texts)) if texts[at].strip()]


def find_header(lines: list[Line], wanted: int | None) -> Line | None:
    """The first with the prompt's columns, or else the fullest, whose names the error will list."""
    filled = [line for line in lines if line.filled and wanted in (None, line.number)]
    if wanted and not filled:
        raise InputError(f"--header-line {wanted}: that line is blank, or not one of the first 100")
    if (header := next((line for line in filled if line.has_prompt), None)) is None:
        return max(filled, key=lambda line: (len(line.cells) > 1, line.filled), default=None)
    for line in filled:
        # A line above that is as full is no title: a row's cell may hold the word "prompt".
        is_as_full = 1 < header.filled <= line.filled <= len(header.cells)
        is_split_alike = line.mark == header.mark and not line.is_spaced
        is_no_title = line.number < header.number and is_as_full and is_split_alike
        if is_no_title or (line.has_prompt and line.filled > header.filled):
            first, second = sorted([header.number, line.number])
            raise InputError(
                f"line {first} or line {second} could be the header; say which with --header-line"
            )
    return header
