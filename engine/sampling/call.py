"""One call's arguments, as both kernels take them."""

import ctypes
import struct

from torch import Tensor

from engine.sampling.batch import SamplingBatch
from engine.sampling.output import SamplerOutput
from engine.sampling.packing import DTYPES, RowSettings
from engine.system.native import Library, UnavailableError

# SampleCall of csrc/sampler/call.h: the logits, then the sequences' part, then the rows'.
_CALL = struct.Struct("Pqqqii PPPPqP PPPPiPqPqPP")
LAYOUT = (_CALL.size, ctypes.sizeof(RowSettings))


def require_layout(library: Library) -> None:
    if library.layout != LAYOUT:
        raise UnavailableError("the native sampler is out of date; `pip install .` rebuilds it")


def pack_call(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
    scratch: Tensor | None = None,
    scratch_stride: int = 0,
) -> bytes:
    """Bytes, since a ctypes structure takes several times as long to fill."""
    rows, vocab_size = logits.shape
    row_stride, column_stride = logits.stride()
    settings, listed_ids, biases = batch.packed
    return _CALL.pack(
        logits.data_ptr(),
        rows,
        row_stride,
        column_stride,
        vocab_size,
        DTYPES.index(logits.dtype),
        settings.data_ptr(),
        listed_ids.data_ptr(),
        biases.data_ptr(),
        batch.history.data_ptr(),
        batch.history.shape[1],
        batch.prompt_lengths.data_ptr(),
        0 if batch.sequences is None else batch.sequences.data_ptr(),
        batch.output_lengths.data_ptr(),
        positions.data_ptr(),
        0 if batch.drafted is None else batch.drafted.data_ptr(),
        batch.candidate_window,
        0 if bitmask is None else bitmask.data_ptr(),
        0 if bitmask is None else bitmask.stride(0),
        0 if scratch is None else scratch.data_ptr(),
        scratch_stride,
        out.token_ids.data_ptr(),
        out.status.data_ptr(),
    )
