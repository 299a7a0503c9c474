"""The binding of the fused C++ sampler in csrc/sampler/cpu."""

import torch
from torch import Tensor

from engine.sampling.batch import SamplingBatch
from engine.sampling.call import pack_call, require_layout
from engine.sampling.output import SamplerOutput
from engine.system.native import UnavailableError, cpu_library
from engine.system.threads import start_kernel_threads

_CPU = torch.device("cpu")


def require(device: torch.device) -> None:
    if device != _CPU:
        raise UnavailableError(f"the cpu sampler cannot read logits on {device}")
    require_layout(cpu_library())


def sample_rows(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
) -> None:
    call = pack_call(logits, batch, positions, bitmask, out)
    if not cpu_library().functions.tokenrace_sample(call, start_kernel_threads()):
        raise MemoryError("the CPU sampler could not allocate its block summaries")
