"""Builds csrc/sampler/cuda for the CPU, and puts it where the package expects a GPU."""

import contextlib
import ctypes
import functools
import os

from engine.sampling import cuda
from tests import native_builds

ORDERS = ("forward", "reverse", "random")


class Kernel:
    """As engine.system.nvrtc's, on a chip with the shared memory of sm_86."""

    processors, most_shared_bytes = 24, 99 * 1024

    def launch(self, grid, threads, shared_bytes, stream, argument):
        if fault := library().launch(*grid, threads, shared_bytes, argument):
            raise RuntimeError(fault.decode())


def build(source="tests/emulator/launch.cu", sanitize=False):
    arguments = ["-fno-strict-aliasing", "-U_FORTIFY_SOURCE", *cuda.DEFINES]
    arguments += [f"-DEMULATOR_SHARED_BYTES={Kernel.most_shared_bytes}"]
    arguments += ["tests/emulator/scheduler.cpp", "-x", "c++", source]
    return native_builds.build(
        arguments, ("csrc/common", "csrc/sampler", "csrc/sampler/cuda", "tests/emulator"), sanitize
    )


@functools.cache
def library():
    functions = ctypes.CDLL(build(sanitize=native_builds.SANITIZE in os.environ))
    functions.launch.restype = ctypes.c_char_p
    return functions


def configure(order, skipped_barrier=""):
    library().emulator_configure(ORDERS.index(order), skipped_barrier.encode())


def install(monkeypatch, order):
    """From here on, the CPU counts as a GPU. All else is the package's own CUDA backend."""
    configure(order)
    scratch = cuda._scratch

    def poisoned(batch, size):
        return scratch(batch, size).fill_(-1) if size else None

    monkeypatch.setattr(cuda, "kernel_on", lambda device: Kernel())
    monkeypatch.setattr(cuda, "is_gpu", lambda device: device.type == "cpu")
    monkeypatch.setattr(cuda, "current_stream", lambda device: contextlib.nullcontext((0, False)))
    monkeypatch.setattr(cuda, "_scratch", poisoned)
