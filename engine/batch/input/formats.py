"""Chooses the reader for an input, by its name and its first lines."""

import io
import os
import re
from contextlib import ExitStack
from itertools import islice, pairwise, zip_longest
from pathlib import PurePath

from engine.batch.input.columns import Columns
from engine.batch.input.entry import Reading
from engine.batch.input.header import EXCEL_HINT, Line, first_lines
from engine.batch.input.json_array import read_json_array
from engine.batch.input.lines import read_json_lines, read_text
from engine.batch.input.parquet import read_parquet
from engine.batch.input.source import Source, spooled, unzipped
from engine.batch.input.table import read_table
from engine.errors import InputError
from engine.options.input import InputOptions

_OTHER_FILES = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Office file; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zX": "compressed with xz; unpack it, or use gzip",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
    b"\x1f\x8b\x08": "gzipped twice; unpack it once",
    b"%PDF": "a PDF, which has no rows",
    b"\0\0\0\0": "not text: it starts with NUL bytes",
}
_ARRAY = re.compile(r"\[\s*(\{|\]?$)")
_TEXTS = re.compile(r'\[\s*"')
_OBJECT = re.compile(r"""\s*\{\s*(["'}]|$)""")


def start_reading(
    file: io.BufferedReader, name: str, options: InputOptions, columns: Columns, stack: ExitStack
) -> Reading:
    """`stack` gets what must be closed once the entries have been read."""
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    if suffix in (".tar", ".tgz"):
        raise InputError("it is a tar archive; unpack it")
    start, content = unzipped(file)
    chosen = options.input_format
    if chosen == "parquet" or (chosen == "auto" and (start == b"PAR1" or suffix == ".parquet")):
        if file.seekable() and os.pread(file.fileno(), 4, 0) == start:  # not zipped
            return read_parquet(file, columns)
        return read_parquet(spooled(content, stack), columns)  # its index comes last
    for magic, what in _OTHER_FILES.items():
        if start.startswith(magic):
            raise InputError(f"it is {what}")

    source = Source(start, content, options.encoding)
    if chosen == "auto":
        chosen = _recognise(source, suffix, options, columns)
    if chosen == "text":
        return Reading(read_text(source), ["prompt"])
    if chosen in ("json", "jsonl"):
        return Reading(read_json_array(source) if chosen == "json" else read_json_lines(source))
    return read_table(source, options, columns)


def _recognise(source: Source, suffix: str, options: InputOptions, columns: Columns) -> str:
    if suffix in (".csv", ".tsv") or options.delimiter or options.header_line:
        return "csv"
    if EXCEL_HINT.fullmatch(first := next(source.peek(), "").strip()):
        return "csv"
    is_lines = suffix in (".jsonl", ".ndjson")
    if _ARRAY.match(first) or (suffix == ".json" and first.startswith("[")):
        return "json"
    if _TEXTS.match(first) and not is_lines and suffix != ".txt":
        return "json"
    if _OBJECT.match(first) and not first.endswith("}"):
        second = next(islice(source.peek(), 1, None), "")
        if second.lstrip().startswith('"'):  # an indented object, and not a broken line
            return "json"
    if is_lines or suffix == ".json" or not first or _OBJECT.match(first):
        return "jsonl"
    return _table_or_text(first_lines(source, options, columns), suffix == ".txt", columns)


def _table_or_text(lines: list[Line], is_txt: bool, columns: Columns) -> str:
    """Excel saves tables as .txt too, but that name takes a clearer header to overrule."""
    has_json = not is_txt and any(_OBJECT.match(line.text) for line in lines)
    if columns.missing(["prompt"]):  # so text would not do
        return "jsonl" if has_json and not any(line.has_prompt for line in lines) else "csv"
    if lines and lines[0].has_prompt and lines[0].filled == 1 and not is_txt:
        return "csv"
    filled = [line for line in lines if line.filled]
    for line, below in zip_longest(filled, filled[1:]):
        is_first = line is lines[0]
        if line.has_prompt and line.filled > 1 and (is_first or not line.is_spaced):
            # Prose may hold the word "prompt" between commas, and lines above it would be lost.
            fits = below and (below.mark, len(below.cells)) == (line.mark, len(line.cells))
            if is_first and (fits or not below or not line.is_spaced):
                return "csv"
            if fits and not below.is_spaced:
                return "csv"
            raise InputError(
                f"line {line.number} could be a table's header, or text; "
                "give --input-format csv or --input-format text"
            )
    if has_json:
        return "jsonl"  # whose first line is broken
    for line, below in pairwise(lines[: 2 if is_txt else 4]):
        is_prose = re.search(rf"[{line.mark}][ \d]", line.text) or (is_txt and line.mark != "\t")
        if len(line.cells) > 1 and line.mark in below.text and not is_prose:
            raise InputError(
                "it could be a table with no prompt column, or text; give --prompt-column "
                "or --template for a table, or --input-format text"
            )
    return "text"
