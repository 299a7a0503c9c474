"""Verification. Every emitted token is the target's draw, which no draft can bias unless the
sampler is told to let a drafted candidate win."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from engine.outputs import Logprobs
from engine.sampling.batch import SamplingBatch
from engine.sampling.gate import RowError, SampledTokens
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.proposal import Proposal
from engine.structured.bitmask import as_bitmask
from engine.structured.token_masks import ANY


def cut_to_masks(
    batch: list[ScheduledSequence], proposal: Proposal, vocab_size: int
) -> Tensor | None:
    """Cuts each draft at its first illegal token, and returns a mask for each row to verify."""
    if not any(scheduled.sequence.masks for scheduled in batch):
        return None
    masks = []
    for place, scheduled in enumerate(batch):
        if scheduled.sequence.masks:
            masks += (own := scheduled.sequence.masks.along(draft := proposal.read(place)))
            proposal.cut(place, draft[: len(own) - 1])
        else:
            masks += [ANY] * (proposal.lengths[place] + 1)
    return as_bitmask(masks, vocab_size, proposal.device)


def rows_to_verify(running: RunningBatch, proposal: Proposal, window: int | None) -> SamplingBatch:
    """A row for each drafted token, and one after them. Each sees the drafted tokens before it."""
    if not any(lengths := proposal.lengths):
        return running.rows()
    cells = [(place, count) for place, most in enumerate(lengths) for count in range(most + 1)]
    rows = running.rows(cells)
    if window is not None:
        rows.drafted, rows.candidate_window = proposal.at(cells), window
    return rows


@dataclass(slots=True)
class Verified:
    """The one account of a sequence's step: the target's tokens, and what became of the draft."""

    tokens: list[int]
    drafted: int = 0
    accepted: int = 0
    error: str | None = None  # comes after all of the tokens
    logprobs: Sequence[Logprobs] = ()  # of each token, if they were asked for
    prompt_logprobs: Sequence[Logprobs] = ()

    def keep(self, count: int) -> None:
        """The text ends after this many. Later drafted tokens were neither right nor wrong."""
        del self.tokens[count:]
        if count <= self.accepted:
            self.drafted = self.accepted = count


def verify(sampled: SampledTokens, first_row: int, draft: Sequence[int]) -> Verified:
    """The target's tokens, up to and including the first that differs from the draft.

    Later rows follow a token that was never emitted, so they are not read.
    """
    verified = Verified([], len(draft))
    try:
        verified.tokens.append(token := sampled.token(first_row))
        for drafted in draft:
            if token != drafted:
                break
            verified.accepted += 1
            verified.tokens.append(token := sampled.token(first_row + verified.accepted))
    except RowError as error:
        verified.error = str(error)
        verified.keep(len(verified.tokens))
    return verified
