"""Where a job's records go: a stream, or a file that a later run continues."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from engine.batch.input.input_row import InputRow
from engine.batch.output.record_file import RecordFile
from engine.batch.output.resume import Settings
from engine.batch.output.state import JobState, companions
from engine.batch.progress import Tally
from engine.errors import InputError
from engine.options.job import JobOptions

RowSource = Callable[[], Iterator[InputRow]]


class Stream:
    """`todo` are the rows to run, `kept` counts the others, and `write` takes todo's records."""

    def __init__(self, out: BinaryIO, rows: RowSource, context: int) -> None:
        self._out = out
        self.todo, self.kept, self.tally = rows(), 0, Tally(context)

    def write(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self._out.write(line)
            self._out.flush()
            self.tally.add_line(line)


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
        try:
            earlier = None if job.overwrite else JobState.read(self._state_path)
            if not self._is_fresh:
                self._continue(earlier, rows, job.retry_errors)
        except InputError as error:
            raise InputError(
                f"{error}. Give another --output, or --overwrite to start again"
            ) from None

    def write(self, lines: Iterable[bytes]) -> None:
        lines = iter(lines)
        first = list(islice(lines, 1))
        self._file.drop_unchecked()  # before the state, which must never vouch for others' records
        if self._retry:
            self._retry.drop_unchecked()
        elif self._is_retry_stale:
            self._retry_path.unlink(missing_ok=True)
        if first:
            self.state.write(self._state_path)
        self.has_begun = True

        lines = chain(first, lines)
        if self._retry:
            self._replace_outdated(self._retry, lines)
        if self.state.redoes_cut_rows:
            self.state = replace(self.state, redoes_cut_rows=False)
            self.state.write(self._state_path)
        for line in lines:
            self._append(self._file, line)
        self._file.sync()
        replace(self.state, complete=True).write(self._state_path)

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
        self._is_retry_stale = self.state.settings["max_tokens"] != earlier.settings.get(
            "max_tokens"
        )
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
        done, self._outdated = (
            max(self.kept, copied),
            {each for each in self._outdated if each >= copied},
        )
        self.kept = done - len(self._outdated)
        self.todo = (
            row for at, row in enumerate(rest, copied) if at >= done or at in self._outdated
        )

    def _replace_outdated(self, retry: RecordFile, lines: Iterator[bytes]) -> None:
        for index, old in islice(enumerate(self._file.lines()), self.tally.rows, None):
            self._append(retry, next(lines) if index in self._outdated else old)
        retry.take_place_of(self._file)
        self._file = retry

    def _append(self, file: RecordFile, line: bytes) -> None:
        file.append(line)
        self.tally.add_line(line)

    def _open(self, path: Path) -> RecordFile:
        file = RecordFile(path)
        self._files.callback(file.close)
        return file

    def _remove_if_unused(self) -> None:
        if self._is_new and not self.has_begun and self._file.is_empty and self._file.is_in_place:
            self._file.path.unlink(missing_ok=True)
