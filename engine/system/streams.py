"""Where a command writes: the check on a path, and outputs that are written from their start."""

import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import BinaryIO

from engine.errors import InputError


def is_stream(path: str) -> bool:
    """True unless it is, or would be, a file of its own."""
    is_descriptor = re.fullmatch(r"-|/dev/std(out|err)|/(dev|proc/self)/fd/\d+", path)
    return bool(is_descriptor) or (os.path.exists(path) and not os.path.isfile(path))


def is_piped() -> bool:
    """Whether standard input is a pipe or a file, and not a terminal, /dev/null or closed."""
    with suppress(OSError, AttributeError):
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    return False


def check_output(flag: str, output: Path, sources: list[str], beside: Sequence[Path] = ()) -> None:
    """Before any work is done. `beside` are the other files that come with it."""
    if output.is_dir():
        raise InputError(f"{flag} {output} is a folder")
    if not output.parent.is_dir():
        raise InputError(f"{flag} {output}: there is no folder {output.parent}")
    for path, source in product([output, *beside], sources):
        if path.is_file() and os.path.exists(source) and path.samefile(source):
            raise InputError(f"{flag} {output} would overwrite the input {source}")
    if output.exists() and not os.access(output, os.W_OK):
        raise InputError(f"{flag} {output} is not writable")
    if not is_stream(str(output)) and not os.access(output.resolve().parent, os.W_OK):
        raise InputError(f"{flag} {output}: its folder is not writable")


def write_line(text: str) -> None:
    """To standard output, in UTF-8 whatever the locale."""
    with open_stream("-") as out:
        out.write(f"{text}\n".encode())


@contextmanager
def naming(name: str) -> Iterator[None]:
    """A failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or name
        raise


@contextmanager
def open_stream(path: str) -> Iterator[BinaryIO]:
    """Standard output is opened anew, so that bytes that it refused are not tried again at exit."""
    if path == "-":
        with naming("standard output"), open(sys.stdout.fileno(), "wb", closefd=False) as out:
            yield out
    else:
        with naming(path), open(path, "ab") as out:
            yield out
