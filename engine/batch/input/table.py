"""CSV and TSV."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import dropwhile, zip_longest
from typing import NamedTuple

from engine.batch.input.columns import Columns
from engine.batch.input.entry import MAX_ROW, TOO_LONG, Entry, Reading
from engine.batch.input.header import Line, find_header, first_lines
from engine.batch.input.source import Source
from engine.errors import InputError
from engine.options.input import InputOptions

_MAX_LINES = 2**19  # of one row
_IF_TEXT = "write a quote inside quotes twice, or give --no-quoting if the quotes are text"
_HEADER_WARNINGS = {
    "same": "",
    "other": "{} is read as the header of the rows below it",
    "maybe": "{} is read as a row; if it is a header, split the file",
}
_MERGED = (
    "{}: quotes make one row of the {} lines from there to line {}, which each look like a row; "
    "give --no-quoting if the quotes are text"
)


def read_table(source: Source, options: InputOptions, columns: Columns) -> Reading:
    lines = first_lines(source, options, columns)
    header = find_header(lines, options.header_line)
    if header is None:
        if any(source.peek()):
            raise InputError(
                f"line {source.first_number}: no header can be read: it is too long, has no "
                "names, or has a stray quote, which --no-quoting would keep as text"
            )
        return Reading(iter(()))
    rows = _Splitter(source, header).rows()
    _, cells, fault, _ = next(rows)
    if fault:
        raise InputError(f"line {header.number}: {fault}")
    names = _Names(columns.distinct([cell.strip() for cell in cells]))
    warning = None
    if options.header_line is None and header is not lines[0]:
        warning = f"line {header.number} is read as the header, and the lines above it are skipped"
        warning += "; --header-line names another"
    return Reading(_entries(rows, names, header, columns), names.all, warning)


class _Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]
    fault: str | None
    lines: list[str]


class _Names:
    """Those of a header."""

    def __init__(self, names: list[str]) -> None:
        self.width = len(names)
        # A delimiter that ends the header makes no room for a cell.
        while not names[self.width - 1]:
            self.width -= 1
        self.all = [name or f"column {at}" for at, name in enumerate(names[: self.width], 1)]
        self._unnamed = [self.all[at] for at in range(self.width) if not names[at]]
        self._folded = {name.casefold() for name in names if name}

    def entry(self, place: str, cells: list[str]) -> Entry:
        if any(map(str.strip, cells[self.width :])):
            counts = f"the row has {len(cells)} cells, and the header {self.width}"
            # It is often the id, and the only cell that cannot have moved.
            first = {self.all[0]: cells[0]}
            return Entry(place, first, f"{counts}; quote a cell that holds the --delimiter")
        fields = dict(zip_longest(self.all, cells[: self.width], fillvalue=""))
        for name in self._unnamed:
            if not fields.get(name):
                fields.pop(name, None)
        return Entry(place, fields, is_cells=True)

    def as_header(self, cells: list[str], columns: Columns) -> str | None:
        """How like a header a row is, as where two files were joined: "same" has these names in any
        order, "other" surely has others, and "maybe" could be data."""
        words = [cell.strip().casefold() for cell in cells]
        shared = self._folded.intersection(words)
        is_alike = self.width > 1 and len(shared) >= min(2, len(self._folded))
        if not (is_alike and columns.has_prompt(cells)):
            return None
        if (own := {*words} - {""}) == self._folded:
            return "same"
        ids = (word for name, word in zip(self.all, words, strict=False) if columns.has_id([name]))
        return "other" if shared in (own, self._folded) or next(ids, None) in shared else "maybe"


def _entries(
    rows: Iterator[_Row], names: _Names, header: Line, columns: Columns
) -> Iterator[Entry]:
    warnings: dict[str, str] = {}  # by kind, since one of each is enough
    new_header = None
    for number, cells, fault, lines in rows:
        place = f"line {number}"
        likeness = None if fault else names.as_header(cells, columns)
        if likeness:
            warnings.setdefault(likeness, _HEADER_WARNINGS[likeness].format(place))
        if likeness in ("same", "other"):
            names = _Names(columns.distinct([cell.strip() for cell in cells]))
            new_header = new_header or (place if cells != header.cells else None)
        elif fault or any(map(str.strip, cells)):
            if len(lines) > 1 and _look_like_rows(lines, header, len(cells)):
                last = number + len(lines) - 1
                warnings.setdefault("merged", _MERGED.format(place, len(lines), last))
            entry = Entry(place, error=fault) if fault else names.entry(place, cells)
            entry.warning, entry.new_header = "; ".join(filter(None, warnings.values())), new_header
            warnings = dict.fromkeys(warnings, "")
            yield entry


def _look_like_rows(lines: list[str], header: Line, width: int) -> bool:
    """Many programs write a table with no quoting, where two quotes may enclose whole rows.

    A comma of prose has a space after it.
    """
    mark = header.mark
    is_prose = mark != "\t" and not header.is_spaced
    counts = (x.count(mark) - is_prose * x.count(f"{mark} ") for x in lines if x.strip())
    return width > 1 and all(count == width - 1 for count in counts)


class _LineTooLongError(Exception):
    pass


class _Splitter:
    """Splits rows, from the header on. After a stray quote, the next line starts a row again."""

    def __init__(self, source: Source, header: Line) -> None:
        self._source = source
        self._header = header
        self._lines = dropwhile(lambda line: line[0] < header.number, source.lines())
        self._again: deque[tuple[int, str]] = deque()
        self._taken: list[str] = []  # the lines of the row at hand
        self._size = self._number = 0

    def rows(self) -> Iterator[_Row]:
        reader = self._reader()
        swallowed_to = 0  # the last line that a stray quote took for its own
        while True:
            self._taken, self._size = [], 0
            try:
                cells = next(reader, None)
            except _LineTooLongError:
                yield _Row(self._number, [], TOO_LONG, [])
                continue
            except csv.Error:
                fault = f"a quote is not closed where its cell ends; {_IF_TEXT}"
                if self._number < swallowed_to and len(self._taken) > 1:
                    # Going back again for each such line would take quadratic time.
                    raise InputError(f"line {self._number}: {fault}") from None
                self._again.extendleft(reversed([*enumerate(self._taken, self._number)][1:]))
                swallowed_to = max(swallowed_to, self._number + len(self._taken) - 1)
                reader = self._reader()  # the old one may have seen the end
                yield _Row(self._number, [], fault, [])
                continue
            if cells is None:
                return
            text = "".join(self._taken)
            self._source.check_encoding(self._number, text)
            problem = self._source.fault(text)
            if self._number <= swallowed_to and 0 < len(cells) < self._header.filled:
                problem = "the row is short, and may be the rest of the broken cell above it"
            yield _Row(self._number, cells, problem, self._taken)

    def _reader(self) -> Iterator[list[str]]:
        return csv.reader(iter(self._take, ""), **self._header.dialect)

    def _take(self) -> str:
        number, line = self._again.popleft() if self._again else next(self._lines, (0, ""))
        self._size += len(line)
        is_too_long = self._size - line.endswith("\n") > MAX_ROW
        if not self._taken:
            self._number = number
            if is_too_long:
                raise _LineTooLongError
            line = line.removeprefix("\ufeff")  # joined files keep their BOMs
        elif is_too_long or len(self._taken) == _MAX_LINES:
            raise InputError(
                f"line {self._number}: a quote is still open at a row's limit of {MAX_ROW:,} "
                f"characters or {_MAX_LINES:,} lines; {_IF_TEXT}"
            )
        if line:
            self._taken.append(line)
        return line
