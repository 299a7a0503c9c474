"""The sampler's one entry point: checks the arguments, and hands them to a backend."""

import operator
import warnings

import torch
from torch import Tensor

from engine.errors import InputError
from engine.sampling import cpu, cuda, reference
from engine.sampling.batch import SamplingBatch
from engine.sampling.output import SamplerOutput, Status
from engine.sampling.packing import DTYPES, MAX_VOCAB_SIZE
from engine.system.native import UnavailableError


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
    name = choose_sampler(backend, batch.device, logits.shape[1])
    out = _unwritten(out, batch)
    module = cpu if name == "cpu" else cuda if name == "cuda" else reference
    module.sample_rows(logits, batch, positions, bitmask, out)
    return out


def choose_sampler(name: str, device: torch.device, vocab_size: int) -> str:
    """The backend that `name` stands for on this device. Only "auto" falls back, and it warns."""
    if name not in ("auto", "cpu", "cuda", "reference"):
        raise InputError(f"backend must be auto, cpu, cuda or reference, not {name!r}")
    is_on_host = device.type == "cpu" and not cuda.is_gpu(device)
    choices = [name] if name != "auto" else ["cuda", "cpu", "reference"][is_on_host:]
    causes = []
    for choice in choices:
        try:
            if choice == "cpu":
                cpu.require()
            elif choice == "cuda":
                cuda.require(device, vocab_size)
            break
        except UnavailableError as error:
            if name != "auto":
                raise
            causes.append(str(error))
    if causes:
        slower = "cpu sampler on a host copy" if choice == "cpu" else "slow reference sampler"
        warnings.warn(f"using the {slower}: {'; '.join(causes)}", RuntimeWarning, stacklevel=3)
    return choice


def _checked_logits(logits: Tensor, batch: SamplingBatch, vocab_size: int | None) -> Tensor:
    """A view of the logits without their padding."""
    if not isinstance(logits, Tensor):
        raise InputError(f"logits must be a torch tensor, not a {type(logits).__name__}")
    shape = logits.shape
    if len(shape) != 2 or shape[0] != len(batch):
        raise InputError(f"logits must be [{len(batch)}, V] for this batch, not {[*shape]}")
    if logits.dtype not in DTYPES:
        raise InputError(f"logits must be float32, float16 or bfloat16, not {logits.dtype}")
    if logits.device != batch.device:
        raise InputError(f"the logits are on {logits.device}, but the batch is on {batch.device}")
    width = shape[1]
    size = width if vocab_size is None else operator.index(vocab_size)
    if not 1 <= size <= width or size > MAX_VOCAB_SIZE:
        raise InputError(f"vocab_size must be from 1 to {min(width, MAX_VOCAB_SIZE)}, not {size}")
    token_id, source = batch.largest_id
    if token_id >= size:
        raise InputError(f"{source} has token id {token_id}, past the vocabulary of {size}")
    return logits if size == width else logits[:, :size]


def _checked_positions(positions: int | Tensor, batch: SamplingBatch) -> Tensor:
    """int64 [rows]. Each torch operation here would cost as much as sampling a small row."""
    rows = len(batch)
    try:
        given = positions if isinstance(positions, Tensor) else torch.as_tensor(positions)
        is_legal = given.shape in ((rows,), ()) and _are_positions(given)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        is_legal = False
    if not is_legal:
        raise InputError(f"positions must be a whole number from 0 to 2**32 - 1, or {rows} of them")
    if (given.dtype, given.stride(), given.device) == (torch.int64, (1,), batch.device):
        return given
    if given.is_cpu and given.dim() == 0:  # a graph can capture a fill, but not a copy
        return torch.full((rows,), int(given), dtype=torch.int64, device=batch.device)
    return given.to(batch.device, torch.int64).expand(rows).contiguous()


def _are_positions(given: Tensor) -> bool:
    dtype = given.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return False
    if not given.is_cpu:  # looking would wait for the GPU; backends take the low 32 bits
        return True
    listed = given.tolist() if given.dim() else [given.item()]
    return not listed or (min(listed) >= 0 and max(listed) < 2**32)


def _checked_bitmask(bitmask: Tensor, logits: Tensor) -> Tensor:
    rows, words = logits.shape[0], -(-logits.shape[1] // 32)
    has_shape = bitmask.dim() == 2 and bitmask.shape[0] == rows and bitmask.shape[1] >= words
    if not has_shape or bitmask.dtype != torch.int32 or bitmask.device != logits.device:
        raise InputError(f"bitmask must be int32 [{rows}, {words}] on {logits.device}")
    return bitmask if bitmask.stride(1) == 1 else bitmask.contiguous()


def _unwritten(out: SamplerOutput | None, batch: SamplingBatch) -> SamplerOutput:
    like = batch.output_lengths
    unwritten = int(Status.UNWRITTEN)  # torch takes microseconds to look an enum over
    if out is None:
        status = torch.full_like(like, unwritten, dtype=torch.int32)
        return SamplerOutput(torch.empty_like(like), status)
    for tensor, dtype in ((out.token_ids, torch.int64), (out.status, torch.int32)):
        fits = (tensor.shape, tensor.dtype, tensor.device) == (like.shape, dtype, batch.device)
        if not fits or not tensor.is_contiguous():
            raise InputError(
                f"out must be an earlier result of {len(batch)} rows on {batch.device}"
            )
    out.status.fill_(unwritten)
    return out
