"""Finds and loads the compiled CPU library that suits this processor."""

import ctypes
import functools
import importlib.metadata
import os
import warnings
from dataclasses import dataclass

from engine.errors import InputError

INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # each needs more than the one before
OVERRIDE = "TOKENRACE_INSTRUCTION_SET"


class NotBuiltError(InputError):
    """A native library is missing, or does not belong to this source."""


@dataclass(frozen=True)
class Library:
    instruction_set: str
    functions: ctypes.CDLL


@functools.cache
def cpu_library() -> Library:
    """The widest build that this processor runs, unless the environment names another."""
    supported = supported_instruction_sets()
    name = os.environ.get(OVERRIDE) or supported[-1]
    if name not in supported:
        raise InputError(f"{OVERRIDE} is {name!r}, but this processor runs {', '.join(supported)}")
    functions = _load(name)
    if not functions.tokenrace_has_threads():
        message = "tokenrace was built without OpenMP, so its CPU sampler uses one thread"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return Library(name, functions)


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _load("portable").tokenrace_instruction_sets()]


def _load(instruction_set: str) -> ctypes.CDLL:
    # A clone's engine/ hides the installed package, so the library is not beside this file.
    for distribution in importlib.metadata.distributions(name="tokenrace"):
        for file in distribution.files or ():
            if file.stem == f"libtokenrace_cpu_{instruction_set}":
                try:
                    return ctypes.CDLL(str(file.locate()))
                except OSError as error:
                    raise NotBuiltError(f"the native CPU sampler does not load: {error}") from None
    raise NotBuiltError("the native CPU sampler is not built; `pip install .` builds it")
