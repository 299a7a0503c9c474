"""A file of records that only one job holds, and that a kill at any byte leaves usable."""

import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from engine.batch.output.records import RECORD_START, Outline, Record
from engine.batch.row import InputRow
from engine.errors import InputError, warn

SYNC_SECONDS = 1.0  # the most work that a power cut can take back
_HOLE = bytes(8)  # after a power cut, blocks that were never written read as zeros


class RecordFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _open_locked(path)
        self._end = 0  # of the records that `check` found whole
        self._synced = time.monotonic()

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == 0

    @property
    def is_in_place(self) -> bool:
        return _is_at(self._file, self.path)

    def lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(self._file.readline, b"")

    def check(self, rows: Iterator[InputRow]) -> Iterator[tuple[InputRow, Outline]]:
        """The whole records, each of which must be that of the next of `rows`."""
        for number, line in enumerate(self.lines(), 1):
            if _is_torn(line):
                return
            try:
                found = Record.parse(line).outline
            except (ValueError, LookupError, TypeError, RecursionError):
                raise InputError(f"{self.path}, line {number}: it is not a record") from None
            row = next(rows, None)
            if row is None or found.id != row.id:
                due = f"the record of id {row.id!r:.80}" if row else "the end"
                raise InputError(f"{self.path}, line {number}: expected {due}")
            self._end += len(line)
            yield row, found

    def drop_unchecked(self) -> None:
        if self._file.seek(0, os.SEEK_END) > self._end:
            self._file.truncate(self._end)
        self.sync()

    def append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        if time.monotonic() - self._synced >= SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """It raises if the path has passed to another file, which our lock does not cover."""
        if not self.is_in_place:
            raise InputError(
                f"{self.path} was removed or replaced while the job ran; put it back to continue"
            )
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def take_place_of(self, other: "RecordFile") -> None:
        self.sync()
        other.sync()
        self.path.chmod(other.path.stat().st_mode)
        self.path = self.path.replace(other.path)

    def close(self) -> None:
        self._file.close()


def _is_torn(line: bytes) -> bool:
    start = line.partition(b"\0")[0][: len(RECORD_START)]
    return (not line.endswith(b"\n") or _HOLE in line) and RECORD_START.startswith(start)


def _open_locked(path: Path) -> BinaryIO:
    """The system frees the lock when its holder dies, so none is ever stale."""
    while True:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(f"{path} is locked: another job is writing it") from None
        except OSError as error:  # some clusters' file systems have no locks
            warn(f"cannot lock {path} ({error.strerror}), so run only one job on it")
        # The last holder may have replaced or removed it meanwhile.
        if _is_at(file, path):
            return file
        file.close()


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
