"""Builds csrc/sampler/cuda for the CPU, and puts it where the package expects a GPU."""

import contextlib
import functools
import os

from engine.sampling import cuda
from engine.system import native
from tests import native_builds

ORDERS = ("forward", "reverse", "random")


def build(source="csrc/sampler/cuda/library.cu", sanitize=False):
    arguments = ["-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-Itests/emulator"]
    arguments += ["tests/emulator/scheduler.cpp", "-x", "c++", source]
    return native_builds.build(
        arguments, ("csrc/common", "csrc/sampler", "csrc/sampler/cuda", "tests/emulator"), sanitize
    )


@functools.cache
def library():
    return native.Library(build(sanitize=native_builds.SANITIZE in os.environ), "cuda")


def configure(order, skipped_barrier=""):
    library().functions.emulator_configure(ORDERS.index(order), skipped_barrier.encode())


def install(monkeypatch, order):
    """From here on, the CPU counts as a GPU. All else is the package's own CUDA backend."""
    configure(order)
    adjustments = cuda._adjustments

    def poisoned(batch, vocab_size):
        scratch = adjustments(batch, vocab_size)
        return scratch if scratch is None else scratch.fill_(-1)

    monkeypatch.setattr(native, "cuda_library", library)
    monkeypatch.setattr(cuda, "is_gpu", lambda device: device.type == "cpu")
    monkeypatch.setattr(cuda, "current_stream", lambda device: contextlib.nullcontext((0, False)))
    monkeypatch.setattr(cuda, "_adjustments", poisoned)
