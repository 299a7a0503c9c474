"""Verification. Every emitted token is the target's draw, which no draft can bias unless the
sampler is told to let a drafted candidate win."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.sampling.batch import SamplingBatch
from engine.sampling.gate import SampledTokens
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.proposal import Proposal
from engine.structured.bitmask import as_bitmask, masks_along


def within_grammars(
    batch: list[ScheduledSequence], proposal: Proposal, vocab_size: int
) -> tuple[Proposal, Tensor | None]:
    """The drafts as far as their grammars let them go, and a mask for each row that verifies them.

    A grammar lives on the host, so with one, a step waits for a draft model's tokens.
    """
    if not any(scheduled.sequence.constraint for scheduled in batch):
        return proposal, None
    drafts, masks = [], []
    for place, scheduled in enumerate(batch):
        draft = proposal.read(place)
        own = masks_along(scheduled.sequence.constraint, draft)
        drafts.append(draft[: len(own) - 1])
        masks += own
    return Proposal.of(drafts, proposal.device), as_bitmask(masks, vocab_size, proposal.device)


def rows_to_verify(running: RunningBatch, proposal: Proposal, window: int | None) -> SamplingBatch:
    """A row for each drafted token, and one after them. Each sees the drafted tokens before it."""
    lengths = list(enumerate(proposal.lengths))
    rows = running.rows([(place, count) for place, most in lengths for count in range(most + 1)])
    if window is not None and lengths:
        rows.drafted = torch.cat([proposal.token_ids[place, : most + 1] for place, most in lengths])
        rows.candidate_window = window
    return rows


def verified_tokens(sampled: SampledTokens, first_row: int, draft: list[int]) -> Iterator[int]:
    """The target's draws, up to and including the first that differs from the draft.

    Later rows follow a token that was never emitted, so they are not read.
    """
    for offset, drafted in enumerate([*draft, None]):
        token = sampled.token(first_row + offset)
        yield token
        if token != drafted:
            return
