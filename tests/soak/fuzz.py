"""Runs the fuzzers on a build of the CPU kernels that has ASan and UBSan in it."""

import random
import sys

import torch

from engine.modeling import recurrent_state
from engine.modeling.backends.cpu import memory
from engine.modeling.forward_batch import BLOCK_SIZE
from engine.system import native, pages
from tests import native_builds
from tests.soak import fuzz_kernels, fuzz_sampler

# As in CMakeLists.txt.
_FLAGS = {
    "portable": [],
    "avx2": ["-march=haswell", "-mtune=generic"],
    "avx512": ["-march=skylake-avx512", "-mprefer-vector-width=512"],
}
_FLAGS["amx"] = _FLAGS["avx512"]


def library(build):
    sources = ["csrc/sampler/cpu/library.cpp", "csrc/model/cpu/library.cpp"]
    sources.append(f"-DTOKENRACE_BLOCK_SIZE={BLOCK_SIZE}")
    folders = ("csrc/common", "csrc/sampler", "csrc/sampler/cpu", "csrc/model/cpu")
    return native_builds.build(["-pthread", *_FLAGS[build], *sources], folders, sanitize=True)


def run(build, seed, rows, shapes, *more, capture=True):
    arguments = (library(build), build, seed, rows, shapes, *more)
    return native_builds.run_sanitized("-m", "tests.soak.fuzz", *arguments, capture=capture)


def main(path, build, seed, rows, shapes, then=None):
    assert build in native.supported_instruction_sets()  # which also asks the system for AMX
    native.supported_instruction_sets = lambda: (build,)
    native._load = lambda name: native.Library(path, name)
    # From the heap and of the exact size, so that ASan guards both ends.
    memory.fresh_pages = recurrent_state.fresh_pages = lambda size: torch.zeros(
        size, dtype=torch.uint8
    )
    pages.Arena.take = lambda _, size: memory.fresh_pages(size)

    rng = random.Random(int(seed))
    torch.manual_seed(int(seed))
    counts = fuzz_sampler.fuzz(rng, int(rows)) | fuzz_kernels.fuzz(rng, int(shapes))
    print(
        *(f"{count:>12,} {build}: {name}" for name, count in counts.items()), sep="\n", flush=True
    )
    if then == "overrun":
        fuzz_sampler.overrun()


if __name__ == "__main__":
    main(*sys.argv[1:])
