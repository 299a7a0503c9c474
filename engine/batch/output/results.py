"""Where a job's records go: a stream, or a file that a later run continues."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, BinaryIO

from engine.batch.output.record_file import RecordFile
from engine.batch.output.records import Outline, Record
from engine.batch.output.resume import Settings
from engine.batch.output.state import JobState, companions
from engine.batch.row import InputRow
from engine.console import counted
from engine.errors import InputError, restated
from engine.options.job import JobOptions

RowSource = Callable[[], Iterator[InputRow]]


@dataclass
class Tally:
    """Of all the results, those of earlier runs too."""

    context: int
    rows: int = 0
    failed: int = 0
    cut: Counter[str] = field(default_factory=lambda: Counter({"by max_tokens": 0}))

    def add(self, found: Outline) -> None:
        self.rows += 1
        self.failed += found.failed
        # A row that only scores its prompt has no text to cut.
        if found.output_tokens and (limit := found.is_cut_by(self.context)):
            self.cut[f"by {limit}"] += 1
        if "repetition" in found.finish_reasons:
            self.cut["in a loop"] += 1

    def __str__(self) -> str:
        cut = (f"{count} cut {how}" for how, count in self.cut.items())
        return ", ".join([counted(self.rows, "row"), f"{self.failed} failed", *cut])


class Stream:
    """`todo` are the rows to run, `kept` counts the others, and `write` takes todo's records."""

    def __init__(
        self, out: BinaryIO, rows: RowSource, context: int, copy: IO[bytes] | None
    ) -> None:
        """`copy` gets the records too, for `lines`."""
        self._out, self._copy = out, copy
        self.todo, self.kept, self.tally = rows(), 0, Tally(context)

    def write(self, records: Iterable[Record]) -> None:
        for record in records:
            self._out.write(record.line)
            self._out.flush()
            self.tally.add(record.outline)
            if self._copy:
                self._copy.write(record.line)

    def lines(self) -> Iterator[bytes]:
        assert self._copy
        self._copy.seek(0)
        return iter(self._copy)


class Resumable:
    """As Stream. The records are the only account of progress, so nothing can disagree with them.

    Nothing on disk changes until the first new record is ready: a model that fails to load leaves
    earlier results alone, even under `overwrite`.
    """

    def __init__(
        self,
        path: Path,
        state: JobState,
        settings: Settings,
        rows: RowSource,
        job: JobOptions,
        files: ExitStack,
    ) -> None:
        path = path.resolve() if path.is_symlink() else path
        self.state, self._settings, self._files = state, settings, files
        self._state_path, self._retry_path = companions(path)
        self._is_new, self.has_begun = not path.exists(), False
        self._file = self._open(path)
        files.callback(self._remove_if_unused)
        self._retry: RecordFile | None = None
        self._outdated: set[int] = set()  # indices of the records to replace
        self.todo, self.kept, self.tally = rows(), 0, Tally(settings.context)
        self._is_fresh = job.overwrite or self._file.is_empty
        self._is_retry_stale = self._is_fresh  # one that was left over has other settings
        with restated(after=". Give another --output, or --overwrite to start again"):
            earlier = None if job.overwrite else JobState.read(self._state_path)
            if not self._is_fresh:
                self._continue(earlier, rows, job.retry_errors)

    def write(self, records: Iterable[Record]) -> None:
        records = iter(records)
        first = list(islice(records, 1))
        self._file.drop_unchecked()  # before the state, which must never vouch for others' records
        if self._retry:
            self._retry.drop_unchecked()
        elif self._is_retry_stale:
            self._retry_path.unlink(missing_ok=True)
        if first:
            self.state.write(self._state_path)
        self.has_begun = True

        records = chain(first, records)
        if self._retry:
            self._replace_outdated(self._retry, records)
        if self.state.redoes_cut_rows:
            self.state = replace(self.state, redoes_cut_rows=False)
            self.state.write(self._state_path)
        for record in records:
            self._append(self._file, record)
        self._file.sync()
        replace(self.state, complete=True).write(self._state_path)

    def lines(self) -> Iterator[bytes]:
        return self._file.lines()

    def _continue(self, earlier: JobState | None, rows: RowSource, retries: bool) -> None:
        path = self._file.path
        if earlier is None:
            raise InputError(
                f"{path} exists, and no {self._state_path.name} says that it is a job's"
            )
        if differences := self._settings.differences(self.state, earlier):
            raise InputError(f"cannot continue {path}: {'; '.join(differences)}")
        self._settings.check_headers(earlier, self._file.lines())
        self.state = replace(self.state, first_version=earlier.first_version)
        was, now = earlier.settings.get("max_tokens"), self.state.settings["max_tokens"]
        self._is_retry_stale = was != now
        for index, (row, found) in enumerate(self._file.check(self.todo)):
            self.tally.add(found)
            if self._settings.is_outdated(row, found, earlier):
                self.state = replace(self.state, redoes_cut_rows=True)
                self._outdated.add(index)
            elif retries and found.failed:
                self._outdated.add(index)
        self.kept = self.tally.rows
        if self._outdated:
            self._prepare_retry(rows)

    def _prepare_retry(self, rows: RowSource) -> None:
        """Records keep their order, so all are written again, to a file that itself resumes."""
        self._retry = self._open(self._retry_path)
        self.tally, rest = Tally(self.tally.context), rows()
        for _, found in () if self._is_retry_stale else self._retry.check(rest):
            self.tally.add(found)
        copied = self.tally.rows
        done = max(self.kept, copied)
        self._outdated = {each for each in self._outdated if each >= copied}
        self.kept = done - len(self._outdated)
        self.todo = (
            row for at, row in enumerate(rest, copied) if at >= done or at in self._outdated
        )

    def _replace_outdated(self, retry: RecordFile, records: Iterator[Record]) -> None:
        for index, old in islice(enumerate(self._file.lines()), self.tally.rows, None):
            self._append(retry, next(records) if index in self._outdated else Record.parse(old))
        retry.take_place_of(self._file)
        self._file = retry

    def _append(self, file: RecordFile, record: Record) -> None:
        file.append(record.line)
        self.tally.add(record.outline)

    def _open(self, path: Path) -> RecordFile:
        file = RecordFile(path)
        self._files.callback(file.close)
        return file

    def _remove_if_unused(self) -> None:
        if self._is_new and not self.has_begun and self._file.is_empty and self._file.is_in_place:
            self._file.path.unlink(missing_ok=True)
