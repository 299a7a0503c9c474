import codecs
import io
from dataclasses import dataclass
from typing import Any

from engine.options.declare import Options, option
from engine.options.kinds import Boolean, Choice, Integer, Kind, Text


class _Encoding(Kind):
    metavar = "NAME"

    def check(self, value: Any) -> str:
        try:
            name = codecs.lookup(value).name
            io.TextIOWrapper(io.BytesIO(), name)  # refuses base64 and its like
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"must be a text encoding such as cp1252, not {value!r}") from None
        return name


class _Delimiter(Kind):
    metavar = "CHARACTER"

    def check(self, value: Any) -> str:
        mark = "\t" if value in ("tab", "\\t") else value
        if isinstance(mark, str) and len(mark) == 1 and mark not in '"\r\n':
            return mark
        raise ValueError(f"must be tab, or one character but a quote or line end, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class InputOptions(Options):
    """How the input becomes rows."""

    input_format: str = option(
        "auto",
        Choice("auto", "jsonl", "json", "csv", "tsv", "text", "parquet"),
        "auto goes by the input's name and first lines",
    )
    encoding: str | None = option(
        None, _Encoding(), "the input's, if it is not UTF-8 and has no BOM"
    )
    prompt_column: str | None = option(None, Text("NAME"), "the column that holds the prompt")
    id_column: str | None = option(None, Text("NAME"), "the column that holds the id")
    template: str | None = option(
        None, Text(), "makes the prompt: each {name} is filled from that column"
    )
    limit: int | None = option(None, Integer(0), "run only this many rows from the start")
    row_settings: bool | None = option(
        None,
        Boolean(),
        "read a column that is named like a sampling or chat option as that setting; "
        "if unset, only with neither --template nor --prompt-column",
    )
    delimiter: str | None = option(
        None, _Delimiter(), "what separates a table's cells; if unset, the header shows it"
    )
    header_line: int | None = option(
        None, Integer(1), "a table's header; if unset, the first line with the prompt's columns"
    )
    quoting: bool = option(True, Boolean(), "a table's cell that starts with a quote is quoted")
    decimal_comma: bool | None = option(
        None, Boolean(), "whether a whole number written 1,000 is 1, and 1.000 a thousand"
    )

    @property
    def reads_settings(self) -> bool:
        """A file whose prompt must be pointed out was not written for us, so it is all data."""
        is_foreign = self.template or self.prompt_column
        return not is_foreign if self.row_settings is None else self.row_settings
