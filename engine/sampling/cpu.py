"""The binding of the fused C++ sampler in csrc/sampler/cpu."""

from torch import Tensor

from engine.sampling.batch import SamplingBatch
from engine.sampling.call import pack_call, require_layout
from engine.sampling.output import SamplerOutput
from engine.system.native import cpu_library
from engine.system.threads import start_kernel_threads


def require() -> None:
    require_layout(cpu_library())


def sample_rows(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
) -> None:
    if not logits.is_cpu and len(logits):
        return _sample_host_copy(logits, batch, positions, bitmask, out)
    call = pack_call(logits, batch, positions, bitmask, out)
    if not cpu_library().functions.tokenrace_sample(call, start_kernel_threads()):
        raise MemoryError("the CPU sampler could not allocate its block summaries")


def _sample_host_copy(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
) -> None:
    def copied(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    drawn, mask = SamplerOutput(*map(copied, out)), None if bitmask is None else copied(bitmask)
    rows, positions = batch.on_host(), copied(positions)
    sample_rows(logits.detach().cpu(), rows, positions, mask, drawn)  # the one copy that waits
    for there, here in zip(out, drawn, strict=True):
        there.copy_(here, non_blocking=True)
