"""The binding of the fused C++ sampler in csrc/cpu."""

import ctypes

import torch
from torch import Tensor

from engine.native import NotBuiltError, cpu_library
from engine.sampling.batch import SamplingBatch
from engine.sampling.output import SamplerOutput
from engine.sampling.packing import DTYPES, RowSettings, SampleCall


def require_library() -> None:
    functions = cpu_library().functions
    built = functions.tokenrace_call_size(), functions.tokenrace_row_size()
    if built != (ctypes.sizeof(SampleCall), ctypes.sizeof(RowSettings)):
        raise NotBuiltError("the native CPU sampler is out of date; `pip install .` rebuilds it")


def sample_rows(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
) -> None:
    call = SampleCall(
        logits=logits.data_ptr(),
        rows=logits.shape[0],
        row_stride=logits.stride(0),
        column_stride=logits.stride(1),
        vocab_size=logits.shape[1],
        dtype=DTYPES.index(logits.dtype),
        settings=batch.packed.rows.data_ptr(),
        listed_ids=batch.packed.listed_ids.data_ptr(),
        biases=batch.packed.biases.data_ptr(),
        history=batch.history.data_ptr(),
        history_stride=batch.history.stride(0),
        prompt_lengths=batch.prompt_lengths.data_ptr(),
        output_lengths=batch.output_lengths.data_ptr(),
        positions=positions.data_ptr(),
        bitmask=None if bitmask is None else bitmask.data_ptr(),
        bitmask_stride=0 if bitmask is None else bitmask.stride(0),
        token_ids=out.token_ids.data_ptr(),
        status=out.status.data_ptr(),
    )
    if not cpu_library().functions.tokenrace_sample(ctypes.byref(call), torch.get_num_threads()):
        raise MemoryError("the CPU sampler could not allocate its block summaries")
