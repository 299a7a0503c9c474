"""Chooses the reader for an input, by its name and its first lines."""

import io
import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from itertools import islice, pairwise, starmap
from pathlib import PurePath

from engine.batch.input.columns import Columns
from engine.batch.input.entry import Reading
from engine.batch.input.header import DELIMITERS, HeaderSearch
from engine.batch.input.json_array import read_json_array
from engine.batch.input.lines import read_json_lines, read_text
from engine.batch.input.parquet import read_parquet
from engine.batch.input.source import Source, unzipped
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
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(content, copy)  # its index comes last
        return read_parquet(copy, columns)
    for magic, what in _OTHER_FILES.items():
        if start.startswith(magic):
            raise InputError(f"it is {what}")

    source = Source(start, content, options.encoding)
    if chosen == "auto":
        chosen = _recognise(source, suffix, options, columns)
    if chosen == "jsonl":
        reading = Reading(read_json_lines(source))
    elif chosen == "json":
        reading = Reading(read_json_array(source))
    elif chosen == "text":
        reading = Reading(read_text(source), ["prompt"])
    else:
        reading = read_table(source, options, columns)
    meant = {"input_format": chosen, "encoding": source.encoding.removesuffix("-sig")}
    return reading._replace(chosen={**meant, **reading.chosen})


def _recognise(source: Source, suffix: str, options: InputOptions, columns: Columns) -> str:
    if suffix in (".csv", ".tsv") or options.delimiter or options.header_line:
        return "csv"
    first = next(source.peek(), "").strip()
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
    return _table_or_text(source, suffix == ".txt", options, columns)


def _table_or_text(source: Source, is_txt: bool, options: InputOptions, columns: Columns) -> str:
    """Excel saves tables as .txt too, but that name takes a clearer header to overrule."""
    text_would_do = not columns.missing(["prompt"])
    search = HeaderSearch(source, options, columns)
    for header in search.matches():
        is_first = header.number == source.first_number
        if header.filled > 1 and (is_first or not header.dialect["skipinitialspace"]):
            if text_would_do and not search.fits_the_next_row(header):
                raise InputError(
                    f"line {header.number} could be a table's header, or text; "
                    "give --input-format csv or --input-format text"
                )
            return "csv"
        if not text_would_do or (is_first and not is_txt):
            return "csv"
    lines = [line for line in source.peek() if line.strip()]
    if not is_txt and any(map(_OBJECT.match, lines)):
        return "jsonl"  # whose first line is broken
    if not any(starmap(_may_start_a_table, pairwise(lines[:4]))):
        return "text"
    if not text_would_do:
        return "csv"  # for the error that lists its columns
    if is_txt and not all("\t" in line.strip() for line in lines[:2]):
        return "text"
    raise InputError(
        "it could be a table with no prompt column, or text; give --prompt-column "
        "or --template for a table, or --input-format text"
    )


def _may_start_a_table(line: str, following: str) -> bool:
    """In prose, a comma has a space or a digit after it."""
    return any(
        mark in following and mark in line and not re.search(rf"[{mark}][ \d]", line)
        for mark in DELIMITERS
    )
