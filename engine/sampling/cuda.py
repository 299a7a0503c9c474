"""The binding of the fused CUDA sampler in csrc/sampler/cuda. It never waits for the device."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine.errors import InputError
from engine.sampling import self_check
from engine.sampling.batch import SamplingBatch
from engine.sampling.call import pack_call, require_layout
from engine.sampling.output import SamplerOutput
from engine.system import native
from engine.system.native import UnavailableError


class LaunchError(RuntimeError):
    """CUDA refused to queue the kernel."""


def require(device: torch.device, vocab_size: int) -> None:
    if not is_gpu(device):
        raise InputError(f"the cuda sampler cannot read logits on {device}")
    library = native.cuda_library()
    require_layout(library)
    if vocab_size > (most := library.functions.tokenrace_most_vocab_size()):
        raise UnavailableError(f"the cuda sampler takes {most} logits a row, not {vocab_size}")
    if fault := self_check_fault(device):
        raise UnavailableError(f"the cuda sampler failed its self-check on {device}: {fault}")


@functools.cache
def self_check_fault(device: torch.device) -> str | None:
    """A kernel that is right under one toolkit or chip can be wrong under another."""
    with current_stream(device) as (_, is_capturing):
        if is_capturing:
            raise InputError("call sample once before capturing it, since it first checks itself")
    try:
        return self_check.first_fault(sample_rows, device)
    except LaunchError as error:
        return str(error)


def sample_rows(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
) -> None:
    call = pack_call(logits, batch, positions, bitmask, out, _adjustments(batch, logits.shape[1]))
    with current_stream(batch.device) as (stream, is_capturing):
        launch = native.cuda_library().functions.tokenrace_launch
        error = launch(call, batch.device.index or 0, ctypes.c_void_p(stream))
    if error:
        raise LaunchError(f"the kernel did not launch: {error.decode()}")
    batch.last_drawn = out.token_ids
    batch.is_captured |= is_capturing


def _adjustments(batch: SamplingBatch, vocab_size: int) -> Tensor | None:
    """The kernel's scratch. It stays with the batch, so only its largest call yet allocates."""
    if not batch.keeps_history and not batch.packed.listed_ids.numel():
        return None
    size = len(batch) * vocab_size
    if not batch.adjustments or batch.adjustments[-1].numel() < size:
        if not batch.is_captured:  # a graph goes on writing to the scratch that it was given
            batch.adjustments.clear()
        batch.adjustments.append(torch.empty(size, dtype=torch.int32, device=batch.device))
    return batch.adjustments[-1]


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def current_stream(device: torch.device) -> Iterator[tuple[int, bool]]:
    """The caller's stream on this device, and whether a graph is capturing it."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing()
