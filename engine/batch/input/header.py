"""Finds a table's header and delimiter, by the columns that the job needs."""

import csv
import re
from typing import Any, NamedTuple

from engine.batch.input.columns import Columns
from engine.batch.input.entry import MAX_ROW
from engine.batch.input.source import Source
from engine.errors import InputError
from engine.options.input import InputOptions

DELIMITERS = ",;\t|"
_HEADER_LINES = 20  # a quoted name may hold line breaks
_NO_DELIMITER = "\udfff"  # no decoded text has it
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


class Header(NamedTuple):
    number: int  # of its line
    cells: list[str]
    dialect: dict[str, Any]  # for csv.reader

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


class HeaderSearch:
    def __init__(self, source: Source, options: InputOptions, columns: Columns) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
        self._options = options
        self._columns = columns
        self._first = source.first_number
        self._lines = list(source.peek())
        hint = _EXCEL_HINT.fullmatch(self._lines[0]) if self._lines else None
        self._given = options.delimiter or (hint[1] if hint and hint[1] != '"' else None)
        if options.input_format == "tsv":
            self._given = self._given or "\t"
        if hint:
            self._lines[0] = "\n"

    def matches(self) -> list[Header]:
        """The lines that have the prompt's columns."""
        return [each for each in self._candidates() if self._columns.has_prompt(each.cells)]

    def header(self) -> Header | None:
        """With no match, the fullest line, whose names the error will list."""
        if not (matches := self.matches()):
            candidates = self._candidates()
            return max(
                candidates, key=lambda each: (len(each.cells) > 1, each.filled), default=None
            )
        header = matches[0]
        rivals = [each.number for each in matches if each.filled > header.filled]
        if self._options.header_line is None and self._continues_a_table(header):
            rivals.append(self._first)
        if rivals:
            first, second = sorted([header.number, rivals[0]])
            raise InputError(
                f"line {first} or line {second} could be the header; say which with --header-line"
            )
        return header

    def fits_the_next_row(self, header: Header) -> bool:
        below = range(header.number + 1, self._first + len(self._lines))
        rows = (self._split_at(number, header.dialect["delimiter"]) for number in below)
        row = next((row for row in rows if row.filled), None)
        if header.number == self._first:
            is_prose = header.dialect["skipinitialspace"]
            return not is_prose or row is None or len(row.cells) == len(header.cells)
        # Lines would be dropped as a title, so prose with as many commas is not enough.
        return bool(row and row.dialect == header.dialect and len(row.cells) == len(header.cells))

    def has_text_above(self, header: Header) -> bool:
        return any(line.strip() for line in self._lines[: header.number - self._first])

    def _candidates(self) -> list[Header]:
        numbers = range(self._first, self._first + len(self._lines))
        if (wanted := self._options.header_line) is None:
            return [header for header in map(self._split, numbers) if header.filled]
        if wanted not in numbers or not self._split(wanted).filled:
            raise InputError(
                f"--header-line {wanted}: that line is blank, or not one of the first "
                f"{len(self._lines)} lines"
            )
        return [self._split(wanted)]

    def _split(self, number: int) -> Header:
        """By the delimiter that shows the prompt's columns, and then the most columns."""
        splits = [self._split_at(number, mark) for mark in self._given or DELIMITERS]
        best = max(splits, key=lambda each: (self._columns.has_prompt(each.cells), len(each.cells)))
        if len(best.cells) == 1 and not self._given:
            return self._split_at(number, _NO_DELIMITER)  # so that a prompt keeps its commas
        return best

    def _split_at(self, number: int, delimiter: str) -> Header:
        lines = self._lines[number - self._first :][:_HEADER_LINES]
        dialect: dict[str, Any] = {
            "strict": True,
            "delimiter": delimiter,
            "quoting": csv.QUOTE_MINIMAL if self._options.quoting else csv.QUOTE_NONE,
            # Only where the header shows that habit: a prompt's own leading space matters.
            "skipinitialspace": 0 < lines[0].count(delimiter) == lines[0].count(delimiter + " "),
        }
        try:
            cells = next(csv.reader(lines, **dialect), [])
        except csv.Error:
            cells = []
        return Header(number, cells, dialect)

    def _continues_a_table(self, header: Header) -> bool:
        """Whether a line above is as full, and so no title: a cell may hold the word "prompt"."""
        numbers = range(self._first, header.number)
        above = (self._split_at(number, header.dialect["delimiter"]) for number in numbers)
        return header.filled > 1 and any(
            header.filled <= each.filled <= len(header.cells)
            and not each.dialect["skipinitialspace"]
            for each in above
        )
