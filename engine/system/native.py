"""Finds and loads the compiled libraries."""

import ctypes
import functools
import importlib.metadata
import os
from pathlib import Path

from engine.errors import InputError

BUILDS = ("portable", "avx2", "avx512")  # each needs more than the one before
INSTRUCTION_SETS = (*BUILDS, "amx")  # the last build, with bfloat16 matrices on Intel's matrix unit
OVERRIDE = "TOKENRACE_INSTRUCTION_SET"


class UnavailableError(InputError):
    """A native library is missing, is out of date, or cannot do this work."""


class Library:
    def __init__(self, path: str, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self.functions = functions = ctypes.CDLL(path)
        self.layout = functions.tokenrace_call_size(), functions.tokenrace_row_size()


@functools.cache
def cpu_library() -> Library:
    """The widest instruction set that this processor runs, unless the environment names another."""
    supported = supported_instruction_sets()
    name = os.environ.get(OVERRIDE) or supported[-1]
    if name not in supported:
        raise InputError(f"{OVERRIDE} is {name!r}, but this processor runs {', '.join(supported)}")
    return _load(name)


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _load("portable").functions.tokenrace_instruction_sets()]


@functools.cache
def lookup_library() -> ctypes.PyDLL:
    """Its calls take microseconds, so they keep the GIL."""
    path = installed("libtokenrace_lookup.*", "lookup library")
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"the lookup library does not load: {error}") from None


def installed(pattern: str, name: str) -> Path:
    """A file that the build put in the package. `name` is what an error calls it."""
    # A clone's engine/ hides the installed package, so the file is not beside this one.
    for distribution in importlib.metadata.distributions(name="tokenrace"):
        for file in distribution.files or ():
            if file.match(pattern):
                return Path(str(file.locate()))
    raise UnavailableError(f"the {name} is not built; `pip install .` builds it")


def _load(instruction_set: str) -> Library:
    build = instruction_set if instruction_set in BUILDS else BUILDS[-1]
    path = installed(f"libtokenrace_cpu_{build}.*", "cpu library")
    try:
        return Library(str(path), instruction_set)
    except OSError as error:
        raise UnavailableError(f"the cpu library does not load: {error}") from None
