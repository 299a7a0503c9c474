"""The rows of an input. What is wrong with the whole raises; a bad row only carries an error."""

import hashlib
import os
import reprlib
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any, Self

from engine.batch.input.entry import Entry, Reading
from engine.batch.input.formats import start_reading
from engine.batch.input.row_maker import RowMaker
from engine.batch.input.source import errors_named, open_input, spooled
from engine.batch.row import InputRow
from engine.errors import InputError, warn
from engine.options.call import Call

_HEAD = 100  # most rows that are read to learn what kind of input it is
_MOST_NAMES = 10_000


class RowReader:
    """Iterating gives the rows in order, up to the limit. Only a file gives them more than once."""

    def __init__(self, call: Call, data_columns: Collection[str] = ()) -> None:
        command, options = call.command, call.input
        assert command.input is not None
        self.total: int | None = None
        self.header: Sequence[str] = ()
        self.arrow_schema: Any = None  # of a Parquet input
        self.settings: list[str] = []
        self.unread_settings: list[str] = []  # columns that are named like settings, and are data
        self.new_header: tuple[int, str] | None = None  # the rows above it, and its place
        self._options, self.data_columns = options, data_columns
        self._maker = RowMaker(call, data_columns)
        self.names: dict[str, None] = {}  # of the fields met so far, in order
        self._is_openai = False
        self._new_names: list[str] = []  # not yet checked for a misnamed setting
        with ExitStack() as self._stack:
            self.name, self._file = open_input(command.input, self._stack)
            is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
            self.is_file = is_regular and command.input != "-"
            if call.job.table and not self.is_file:  # a table needs the rows again
                self._file, self.is_file = spooled(self._file, self._stack), True
            self._first_stamp = self._stamp()
            with errors_named(self.name, options.encoding):
                self._survey()
            self._stack = self._stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[InputRow]:
        first_places: dict[bytes, str] = {}
        with errors_named(self.name, self._options.encoding):
            entries = self._start().entries if self.is_file else self._unread
            for index, entry in enumerate(islice(entries, self._options.limit)):
                self._require_unchanged()
                if not self.is_file and (settings := self._notice(entry)):
                    self._warn(f"{entry.place}: also read as settings: {', '.join(settings)}")
                self._report_misnamed()
                row = self._maker.from_entry(entry, index, self._is_openai)
                # The index of a failed row must not cost a good row its id.
                if not row.error or self._has_own_id(entry):
                    _refuse_repeat(row, index, first_places)
                yield row
            self._require_unchanged()

    def entries(self, shard: slice) -> Iterator[Entry]:
        """A file's rows once more, with their fields as it has them, and with no warning again."""
        with errors_named(self.name, self._options.encoding):
            entries = islice(self._start().entries, self._options.limit)
            yield from islice(entries, shard.start, None, shard.step)
            self._require_unchanged()

    def row_of(self, entry: Entry) -> InputRow:
        """With an empty id, if it has none of its own."""
        return self._maker.from_entry(entry, "", self._is_openai)

    def sha256(self) -> str | None:
        """Of the file that is open, whatever its path names by now. Not while rows are read."""
        if not self.is_file:
            return None
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        if self.is_file and self._stamp() != self._first_stamp:
            raise InputError("it changed while the job ran; put it back as it was to continue")

    def _has_own_id(self, entry: Entry) -> bool:
        return self.row_of(entry).id != ""

    def _start(self) -> Reading:
        if self.is_file:
            self._file.seek(0)
        return start_reading(self._file, self.name, self._options, self._maker.columns, self._stack)

    def _survey(self) -> None:
        columns = self._maker.columns
        entries, header, warning, self.arrow_schema = self._start()
        if header is not None:
            self.header = header
            columns.roles(tuple(header))  # raises if two columns have one role
            self._notice(Entry("", dict.fromkeys(header)))
        head = self._read_head(entries)
        self._unread = chain(head, entries)
        if self.is_file:
            self.total = 0
            for entry in islice(self._unread, self._options.limit):
                if entry.new_header and not self.new_header:
                    self.new_header = self.total, entry.new_header
                self.total += 1
                self._notice(entry)
        if self._is_openai:
            if self._options.id_column not in (None, "custom_id"):
                raise InputError("--id-column does not apply: OpenAI's requests have custom_id")
        elif head and not self.names and head[0].error:
            raise InputError(
                f"{head[0].place}: {head[0].error}. No other row can be read either; "
                "if the format is mistaken, give --input-format"
            )
        elif (head or header) and (missing := columns.missing(self.names)):
            shown = ", ".join(map(reprlib.repr, islice(self.names, 30))) or "none"
            raise InputError(f"{missing}. The columns are: {shown}")
        if warning:
            self._warn(warning)
        self._report_misnamed()

    def _report_misnamed(self) -> None:
        if misnamed := self._maker.columns.misnamed(self._new_names):
            self._warn(misnamed)
        self._new_names = []

    def _read_head(self, entries: Iterator[Entry]) -> list[Entry]:
        """No more rows than it takes, since a pipe may be slow, and the same under any limit."""
        head = []
        for entry in islice(entries, _HEAD):
            head.append(entry)
            self._is_openai = self._maker.is_openai(entry)
            self._notice(entry)
            if self._is_openai:
                self.settings.clear()
                self._new_names.clear()
            if self._is_openai or not self._maker.columns.missing(self.names):
                break
        return head

    def _notice(self, entry: Entry) -> list[str]:
        """Gives its warning, keeps its fields' names, and returns those that are new settings."""
        if entry.warning:
            self._warn(entry.warning)
            entry.warning = None  # the first rows come here twice
        if self._is_openai or entry.fields.keys() <= self.names.keys():
            return []
        names, settings = list(entry.fields), []
        with suppress(InputError):  # that row's own error
            roles = self._maker.columns.roles(tuple(names))
            settings = [name for name in roles.settings.values() if name not in self.settings]
            if len(self.names) > _MOST_NAMES:
                names = [*roles.prompts.values(), *filter(None, [roles.id])]
        new = [name for name in names if name not in self.names]
        self._new_names += new
        self.unread_settings += filter(self._maker.columns.is_unread_setting, new)
        self.names |= dict.fromkeys(names)
        self.settings += settings
        return settings

    def _warn(self, message: str) -> None:
        warn(f"{self.name}: {message}")


def _refuse_repeat(row: InputRow, index: int, first_places: dict[bytes, str]) -> None:
    """Ids are compared as text, as seeds take them, and kept as digests, since they may be long."""
    digest = hashlib.blake2b(str(row.id).encode(errors="surrogatepass"), digest_size=12).digest()
    if digest not in first_places:
        first_places[digest] = row.place
    elif not row.error:
        hint = " (a row with no id gets its index)" if row.id == index else ""
        row.error = f"duplicate id {reprlib.repr(row.id)}: {first_places[digest]} has it too{hint}"
