"""The sampler's one entry point: checks the arguments, and hands them to a backend."""

import operator
import warnings

import torch
from torch import Tensor

from engine.errors import InputError
from engine.native import NotBuiltError
from engine.sampling import cpu, reference
from engine.sampling.batch import SamplingBatch
from engine.sampling.output import SamplerOutput, Status
from engine.sampling.packing import DTYPES, MAX_VOCAB_SIZE


def sample(
    logits: Tensor,
    batch: SamplingBatch,
    positions: int | Tensor | None = None,
    vocab_size: int | None = None,
    bitmask: Tensor | None = None,
    backend: str = "auto",
    out: SamplerOutput | None = None,
) -> SamplerOutput:
    """Draws a token for each row of `logits`. A pure function; docs/sampling.md is its contract.

    positions: where in its text each row is; by default, its count of output tokens.
    vocab_size: ids from here on are padding, and are never read.
    bitmask: int32 [rows, ceil(V / 32)]; bit id % 32 of word id // 32 set means allowed.
    backend: "auto", "cpu", "cuda" or "reference". A named backend runs or raises.
    out: an earlier result to write into.
    """
    logits = _checked_logits(logits, batch, vocab_size)
    positions = batch.output_lengths if positions is None else _checked_positions(positions, batch)
    if bitmask is not None:
        bitmask = _checked_bitmask(bitmask, logits)
    sample_rows = {"cpu": cpu.sample_rows, "reference": reference.sample_rows}[
        choose_backend(backend, batch.device)
    ]
    out = _unwritten(out, batch)
    sample_rows(logits, batch, positions, bitmask, out)
    return out


def choose_backend(name: str, device: torch.device) -> str:
    """The backend that `name` stands for on this device. Only "auto" falls back, and it warns."""
    if name not in ("auto", "cpu", "cuda", "reference"):
        raise InputError(f"backend must be auto, cpu, cuda or reference, not {name!r}")
    if name == "reference":
        return name
    try:
        if name == "cpu" and device.type != "cpu":
            raise InputError(f"the cpu sampler cannot read logits on {device}")
        if name == "cuda" or device.type != "cpu":
            wanted = "cuda" if name == "cuda" else device.type
            raise NotBuiltError(f"this version has no native {wanted} sampler")
        cpu.require_library()
    except NotBuiltError as error:
        if name != "auto":
            raise
        message = f"using the slow reference sampler: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return "reference"
    return "cpu"


def _checked_logits(logits: Tensor, batch: SamplingBatch, vocab_size: int | None) -> Tensor:
    """A view of the logits without their padding."""
    if logits.dim() != 2 or logits.shape[0] != len(batch):
        raise InputError(f"logits must be [{len(batch)}, V] for this batch, not {[*logits.shape]}")
    if logits.dtype not in DTYPES:
        raise InputError(f"logits must be float32, float16 or bfloat16, not {logits.dtype}")
    if logits.device != batch.device:
        raise InputError(f"the logits are on {logits.device}, but the batch is on {batch.device}")
    width = logits.shape[1]
    size = width if vocab_size is None else operator.index(vocab_size)
    if not 1 <= size <= min(width, MAX_VOCAB_SIZE):
        raise InputError(f"vocab_size must be from 1 to {min(width, MAX_VOCAB_SIZE)}, not {size}")
    token_id, source = batch.largest_id
    if token_id >= size:
        raise InputError(f"{source} has token id {token_id}, past the vocabulary of {size}")
    return logits if size == width else logits[:, :size]


def _checked_positions(positions: int | Tensor, batch: SamplingBatch) -> Tensor:
    expected = f"positions must be a whole number from 0 to 2**32 - 1, or {len(batch)} of them"
    try:
        given = torch.as_tensor(positions, device=batch.device)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise InputError(expected) from None
    is_whole = not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool)
    if not is_whole or given.shape not in ((), (len(batch),)) or (given.long() >> 32).any():
        raise InputError(expected)
    return given.long().expand(len(batch)).contiguous()


def _checked_bitmask(bitmask: Tensor, logits: Tensor) -> Tensor:
    rows, words = logits.shape[0], -(-logits.shape[1] // 32)
    has_shape = bitmask.dim() == 2 and bitmask.shape[0] == rows and bitmask.shape[1] >= words
    if not has_shape or bitmask.dtype != torch.int32 or bitmask.device != logits.device:
        raise InputError(f"bitmask must be int32 [{rows}, {words}] on {logits.device}")
    return bitmask if bitmask.stride(1) == 1 else bitmask.contiguous()


def _unwritten(out: SamplerOutput | None, batch: SamplingBatch) -> SamplerOutput:
    rows, device = len(batch), batch.device
    if out is None:
        out = SamplerOutput(
            torch.empty(rows, dtype=torch.int64, device=device),
            torch.empty(rows, dtype=torch.int32, device=device),
        )
    elif not all(
        (tensor.shape, tensor.dtype, tensor.device) == ((rows,), dtype, device)
        and tensor.is_contiguous()
        for tensor, dtype in ((out.token_ids, torch.int64), (out.status, torch.int32))
    ):
        raise InputError(f"out must be an earlier result of {rows} rows on {device}")
    out.status.fill_(Status.UNWRITTEN)
    return out
