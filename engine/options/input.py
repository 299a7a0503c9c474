import codecs
import io
import re
from dataclasses import dataclass
from typing import Any

from engine.options.declare import Options, option
from engine.options.kinds import Kind, boolean, choice, integer, text


def _codec(value: Any) -> str:
    name = codecs.lookup(value).name
    io.TextIOWrapper(io.BytesIO(), name)  # refuses base64 and its like
    return name


def _mark(value: Any) -> str | None:
    return "\t" if value in ("tab", "\\t") else re.fullmatch(r'[^"\r\n]', value) and value


_ENCODING = Kind(str, "NAME", "a text encoding such as cp1252", _codec)
_DELIMITER = Kind(str, "CHARACTER", "tab, or one character but a quote or line end", _mark)


@dataclass(frozen=True, kw_only=True)
class InputOptions(Options):
    """How the input becomes rows."""

    input_format: str = option(
        "auto",
        choice("auto", "jsonl", "json", "csv", "tsv", "text", "parquet"),
        "auto goes by the input's name and first lines",
    )
    encoding: str | None = option(None, _ENCODING, "the input's, if it is not UTF-8 and has no BOM")
    prompt_column: str | None = option(None, text("NAME"), "the column that holds the prompt")
    id_column: str | None = option(None, text("NAME"), "the column that holds the id")
    template: str | None = option(
        None, text(), "makes the prompt: each {name} is filled from that column"
    )
    limit: int | None = option(None, integer(0), "run only this many rows from the start")
    row_settings: bool | None = option(
        None,
        boolean(),
        "read a column that is named like a sampling or chat option as that setting; "
        "if unset, only with neither --template nor --prompt-column, and never labels",
    )
    delimiter: str | None = option(
        None, _DELIMITER, "what separates a table's cells; if unset, the header shows it"
    )
    header_line: int | None = option(
        None, integer(1), "a table's header; if unset, the first line with the prompt's columns"
    )
    quoting: bool = option(True, boolean(), "a table's cell that starts with a quote is quoted")
    decimal_comma: bool | None = option(
        None, boolean(), "whether a whole number written 1,000 is 1, and 1.000 a thousand"
    )

    @property
    def reads_settings(self) -> bool:
        """A file whose prompt must be pointed out was not written for us, so it is all data."""
        is_foreign = self.template or self.prompt_column
        return not is_foreign if self.row_settings is None else self.row_settings
