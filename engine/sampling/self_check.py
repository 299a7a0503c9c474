"""Draws with known answers, which a backend must give before it is trusted."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.options.sampling import SamplingParams
from engine.sampling.batch import SamplingBatch
from engine.sampling.output import SamplerOutput, Status
from engine.sampling.packing import DTYPES

SampleRows = Callable[[Tensor, SamplingBatch, Tensor, Tensor | None, SamplerOutput], None]

SEED = 0x0123456789ABCDEF
# The bits of 0.508, which a kernel that writes nothing would pass off as an id.
GARBAGE = 1057103872


class Case(NamedTuple):
    name: str
    logits: Tensor  # one row
    settings: dict[str, Any]
    token_ids: list[int]  # at positions 0, 1, ...
    status: Status = Status.OK
    prompt_ids: tuple[int, ...] = ()
    output_ids: tuple[int, ...] = ()


def first_fault(sample_rows: SampleRows, device: torch.device) -> str | None:
    for case in cases():
        rows = len(case.token_ids)
        params = [SamplingParams(seed=SEED, **case.settings)] * rows
        histories = [case.prompt_ids] * rows, [case.output_ids] * rows
        batch = SamplingBatch(params, *histories, device=device)
        for dtype in DTYPES:
            out = SamplerOutput(
                torch.full((rows,), GARBAGE, dtype=torch.int64, device=device),
                torch.full((rows,), Status.UNWRITTEN, dtype=torch.int32, device=device),
            )
            logits = case.logits.to(device, dtype).repeat(rows, 1)
            sample_rows(logits, batch, torch.arange(rows, device=device), None, out)
            drawn = out.token_ids.tolist(), out.status.tolist()
            if drawn != (expected := (case.token_ids, [int(case.status)] * rows)):
                return f"{case.name} in {dtype} gave the ids and status {drawn}, not {expected}"
    return None


def cases() -> Iterator[Case]:
    """All three dtypes hold these logits exactly."""
    steps = (torch.arange(1000, device="cpu") * 7919 % 1009 // 16).float() / 8
    yield Case("a plain draw", steps, {}, [772, 99, 185, 127])
    yield Case("top_p", steps, {"temperature": 2, "top_p": 0.6}, [772, 99, 185, 495])
    yield Case("top_k", steps, {"temperature": 0.1, "top_k": 20, "top_p": 0.9}, [521, 99, 521, 765])
    penalties = {
        "repetition_penalty": 1.05,
        "frequency_penalty": -0.0625,
        "presence_penalty": -0.25,
    }
    histories = (765, 33), (66, 66, 66, 99, 5)
    yield Case(
        "penalties", steps, {"top_k": 6, **penalties}, [343, 310, 277, 343], Status.OK, *histories
    )
    masks = {"allowed_token_ids": [765, 33, 66, 99, 132, 7], "banned_token_ids": [765, 33]}
    yield Case("masks and a bias", steps, {**masks, "logit_bias": {7: 1.5}}, [7, 99, 66, 66])

    # An odd width leaves the second row unaligned, and a wide one asks for more shared memory.
    never = steps.new_full((180_225,), -math.inf)
    last = never.clone()
    last[-1] = 0
    yield Case("one finite logit", last, {"top_k": 2**30, "top_p": 0.9}, [180_224] * 2)
    yield Case("no finite logit", never[:33], {}, [0], Status.NO_CANDIDATE)
    yield Case("a NaN", steps.where(steps > 0, math.nan), {}, [0], Status.BAD_LOGITS)
    yield Case("ties", steps.new_zeros(5000), {"top_k": 100, "top_p": 0.001}, [0])
