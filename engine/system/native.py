"""Finds and loads the compiled libraries."""

import ctypes
import functools
import importlib.metadata
import os

from engine.errors import InputError

INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # each needs more than the one before
OVERRIDE = "TOKENRACE_INSTRUCTION_SET"


class UnavailableError(InputError):
    """A native library is missing, is out of date, or cannot do this work."""


class Library:
    def __init__(self, path: str, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self.functions = functions = ctypes.CDLL(path)
        self.layout = functions.tokenrace_call_size(), functions.tokenrace_row_size()
        if instruction_set == "cuda":
            functions.tokenrace_launch.restype = ctypes.c_char_p


@functools.cache
def cpu_library() -> Library:
    """The widest build that this processor runs, unless the environment names another."""
    supported = supported_instruction_sets()
    name = os.environ.get(OVERRIDE) or supported[-1]
    if name not in supported:
        raise InputError(f"{OVERRIDE} is {name!r}, but this processor runs {', '.join(supported)}")
    return _load(name)


@functools.cache
def cuda_library() -> Library:
    return _load("cuda")


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _load("portable").functions.tokenrace_instruction_sets()]


def _load(instruction_set: str) -> Library:
    is_cuda = instruction_set == "cuda"
    name = "cuda sampler" if is_cuda else "cpu library"
    stem = "libtokenrace_cuda" if is_cuda else f"libtokenrace_cpu_{instruction_set}"
    # A clone's engine/ hides the installed package, so the library is not beside this file.
    for distribution in importlib.metadata.distributions(name="tokenrace"):
        for file in distribution.files or ():
            if file.stem == stem:
                try:
                    return Library(str(file.locate()), instruction_set)
                except OSError as error:
                    raise UnavailableError(f"the {name} does not load: {error}") from None
    remedy = "`pip install .` builds it" + (" if nvcc is on the PATH" if is_cuda else "")
    raise UnavailableError(f"the {name} is not built; {remedy}")
