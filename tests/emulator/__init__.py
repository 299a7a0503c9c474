"""Builds csrc/cuda for the CPU, and puts it where the package expects a GPU."""

import contextlib
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from engine import native
from engine.sampling import cuda

ROOT = Path(__file__).parents[2]
ORDERS = ("forward", "reverse", "random")
SANITIZE = "TOKENRACE_SANITIZE"  # set in the process that tests/sampling/test_emulator.py starts


def build(source="csrc/cuda/library.cu", sanitize=False):
    """The library's path. It is kept in build/ until a source changes."""
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
    command += ["-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-Itests/emulator", "-Icsrc"]
    checks = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    command += ["-O1", "-g1", *checks] if sanitize else ["-O2"]
    command += ["tests/emulator/scheduler.cpp", "-x", "c++", str(source)]

    digest = hashlib.sha256(str(command).encode())
    folders = ("csrc/common", "csrc/cuda", "tests/emulator")
    for file in [*sorted(file for each in folders for file in ROOT.glob(f"{each}/*.*")), source]:
        digest.update((ROOT / file).read_bytes())
    path = ROOT / "build" / "emulator" / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", partial], cwd=ROOT, check=True)
        partial.replace(path)
    return str(path)


@functools.cache
def library():
    return native.Library(build(sanitize=SANITIZE in os.environ), "cuda")


def configure(order, skipped_barrier=""):
    library().functions.emulator_configure(ORDERS.index(order), skipped_barrier.encode())


def install(monkeypatch, order):
    """From here on, the CPU counts as a GPU. All else is the package's own CUDA backend."""
    configure(order)
    notes = cuda._notes

    def poisoned_notes(batch, vocab_size):
        scratch = notes(batch, vocab_size)
        return scratch if scratch is None else scratch.fill_(-1)

    monkeypatch.setattr(native, "cuda_library", library)
    monkeypatch.setattr(cuda, "is_gpu", lambda device: device.type == "cpu")
    monkeypatch.setattr(cuda, "current_stream", lambda device: contextlib.nullcontext((0, False)))
    monkeypatch.setattr(cuda, "_notes", poisoned_notes)
