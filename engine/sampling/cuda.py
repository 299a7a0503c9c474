"""The binding of the fused CUDA sampler in csrc/sampler/cuda. It never waits for the device."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engine.errors import InputError, one_line
from engine.sampling import self_check
from engine.sampling.batch import SamplingBatch
from engine.sampling.call import LAYOUT, pack_call
from engine.sampling.noise import NOISE_BLOCK
from engine.sampling.output import SamplerOutput
from engine.system.native import UnavailableError, installed

if TYPE_CHECKING:
    from engine.system.nvrtc import Kernel

WARP = 32
MOST_THREADS = 512  # twice as many would have too few registers each
LOGITS_A_THREAD = 32  # in one round of loads
HEADER_BYTES, BLOCK_BYTES = 5392, 19  # of shared memory; see thread_block.cuh
SOURCE = "sampler/cuda/kernel.cu"
# The kernel asserts these, so that stale sources do not compile.
DEFINES = (
    f"-DTOKENRACE_CALL_SIZE={LAYOUT[0]}",
    f"-DTOKENRACE_ROW_SIZE={LAYOUT[1]}",
    f"-DTOKENRACE_MOST_THREADS={MOST_THREADS}",
    f"-DTOKENRACE_HEADER_BYTES={HEADER_BYTES}",
    f"-DTOKENRACE_BLOCK_BYTES={BLOCK_BYTES}",
)
OPTIONS = ("-std=c++17", "-default-device", "--fmad=false", *DEFINES)


def require(device: torch.device, vocab_size: int) -> None:
    if not is_gpu(device):
        raise UnavailableError(f"the cuda sampler cannot read logits on {device}")
    if fault := why_unusable(device):
        raise UnavailableError(f"the cuda sampler {fault}")
    most = (kernel_on(device).most_shared_bytes - HEADER_BYTES) // BLOCK_BYTES * NOISE_BLOCK
    if vocab_size > most:
        raise UnavailableError(
            f"the cuda sampler takes {most} logits a row on {device}, not {vocab_size}"
        )


@functools.cache
def kernel_on(device: torch.device) -> "Kernel":
    from engine.system.nvrtc import Kernel  # a CPU build of torch has no CUDA bindings

    root = installed(SOURCE, "cuda sampler").parents[2]
    return Kernel(device, root, SOURCE, "sample_rows", OPTIONS)


@functools.cache
def why_unusable(device: torch.device) -> str | None:
    """A kernel that is right under one compiler or chip can be wrong under another."""
    with current_stream(device) as (_, is_capturing):
        if is_capturing:
            raise InputError("call sample once before capturing it, since it first checks itself")
    try:
        fault = self_check.first_fault(sample_rows, device)
    except (ImportError, OSError, RuntimeError, UnavailableError) as error:
        return f"cannot run on {device}: {one_line(error)}"
    return fault and f"failed its self-check on {device}: {fault}"


def sample_rows(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
) -> None:
    kernel, (rows, vocab_size) = kernel_on(batch.device), logits.shape
    if not rows:
        return
    blocks = -(-vocab_size // NOISE_BLOCK)
    # Only the vocabulary decides the threads, and parts only find maxima, so no batch can change
    # a draw.
    threads = min(max(vocab_size // LOGITS_A_THREAD // WARP + 1, 2) * WARP, MOST_THREADS)
    parts = max(1, min(kernel.processors // rows, -(-vocab_size // (threads * LOGITS_A_THREAD))))
    has_entries = batch.keeps_history or batch.packed.listed_ids.numel()
    stride = vocab_size if has_entries else blocks if parts > 1 else 0
    call = pack_call(logits, batch, positions, bitmask, out, _scratch(batch, rows * stride), stride)
    with current_stream(batch.device) as (stream, is_capturing):
        kernel.launch((rows, parts), threads, HEADER_BYTES + BLOCK_BYTES * blocks, stream, call)
    batch.last_drawn = out.token_ids
    batch.is_captured |= is_capturing


def _scratch(batch: SamplingBatch, size: int) -> Tensor | None:
    """It stays with the batch, so only its largest call yet allocates."""
    if not size:
        return None
    if not batch.scratch or batch.scratch[-1].numel() < size:
        if not batch.is_captured:  # a graph goes on writing to the scratch that it was given
            batch.scratch.clear()
        batch.scratch.append(torch.empty(size, dtype=torch.int32, device=batch.device))
    return batch.scratch[-1]


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def current_stream(device: torch.device) -> Iterator[tuple[int, bool]]:
    """The caller's stream on this device, and whether a graph is capturing it."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing()
