"""Verification. Every emitted token is the target's draw, which no draft can bias unless the
sampler is told to let a drafted candidate win."""

from collections.abc import Iterator

import torch

from engine.running_batch import RunningBatch
from engine.sampling.batch import SamplingBatch
from engine.sampling.gate import Draws
from engine.spec_decode.proposal import Proposal


def rows_to_verify(running: RunningBatch, proposal: Proposal, window: int | None) -> SamplingBatch:
    """A row for each drafted token, and one after them. Each sees the drafted tokens before it."""
    lengths = list(enumerate(proposal.lengths))
    rows = running.rows([(place, count) for place, most in lengths for count in range(most + 1)])
    if window is not None and lengths:
        rows.drafted = torch.cat([proposal.token_ids[place, : most + 1] for place, most in lengths])
        rows.candidate_window = window
    return rows


def verified_tokens(draws: Draws, first_row: int, draft: list[int]) -> Iterator[int]:
    """The target's draws, up to and including the first that differs from the draft.

    Later rows follow a token that was never emitted, so they are not read.
    """
    for offset, drafted in enumerate([*draft, None]):
        token = draws.token(first_row + offset)
        yield token
        if token != drafted:
            return
