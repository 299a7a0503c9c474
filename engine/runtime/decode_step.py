"""One step's tensor work. Prefill, decoding and verification are the same call."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from engine.modeling.drawer import Drawer
from engine.modeling.forward_batch import Feed
from engine.outputs import Logprobs
from engine.runtime.logprobs import PendingLogprobs
from engine.sampling.gate import Draws, RowError
from engine.sampling.packing import as_longs
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.scheduler import Work
from engine.scheduling.sequence import Sequence
from engine.spec_decode.proposal import Proposal, Proposer
from engine.spec_decode.verify import rows_to_verify, verified_tokens, within_grammars
from engine.text.detokenizer import Vocabulary


@dataclass
class Outcome:
    """What a step made of one sequence. An error comes after all of its tokens."""

    draft: list[int]
    tokens: list[tuple[int, Logprobs | None]] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    error: str | None = None


class _Pending(NamedTuple):
    """One sequence's part of a step, before the host has read it."""

    rows: range  # of the sampler's call
    scored_ids: list[int]
    prompt_logprobs: PendingLogprobs | None
    logprobs: PendingLogprobs | None


@dataclass(frozen=True)
class Decoder:
    target: Drawer
    proposer: Proposer | None
    running: RunningBatch
    vocabulary: Vocabulary
    candidate_window: int | None  # None verifies exactly

    def decode(self, batch: list[Work]) -> list[Outcome]:
        readback = Readback()
        drawing = [work for work in batch if work.draws]
        places = {work.sequence: place for place, work in enumerate(drawing)}
        self.running.update(list(places), max(work.lookahead for work in batch))
        proposal = self._propose(drawing, readback)
        proposal, bitmask = within_grammars(drawing, proposal, self.target.target_vocab_size)

        feeds = [_feed(work, proposal, places.get(work.sequence)) for work in batch]
        rows = rows_to_verify(self.running, proposal, self.candidate_window)
        logits, draws = self.target.draw(feeds, rows, bitmask, readback)
        drawn, scored = logits[: len(rows)], logits[len(rows) :]
        pending = _queue_logprobs(batch, feeds, drawn, scored, draws, readback)

        # All is queued by now, so the first thing read is the step's one wait for the device.
        drafts = [proposal.read(places[work.sequence]) if work.draws else [] for work in batch]
        return [self._read(draws, *each) for each in zip(pending, drafts, strict=True)]

    def _propose(self, drawing: list[Work], readback: Readback) -> Proposal:
        if self.proposer is None:
            return Proposal([0] * len(drawing), self.target.runner.device)
        return self.proposer.propose(drawing, self.running, readback)

    def _read(self, draws: Draws, pending: _Pending, draft: list[int]) -> Outcome:
        outcome = Outcome(draft)
        try:
            if pending.prompt_logprobs:
                for row, token in enumerate(pending.scored_ids):
                    logprobs = pending.prompt_logprobs.at(row, token, self.vocabulary)
                    outcome.prompt_logprobs.append(logprobs)
            if pending.rows:
                for row, token in enumerate(verified_tokens(draws, pending.rows.start, draft)):
                    own = None
                    if pending.logprobs:
                        own = pending.logprobs.at(row, token, self.vocabulary)
                    outcome.tokens.append((token, own))
        except RowError as error:
            outcome.error = str(error)
        return outcome


def _feed(work: Work, proposal: Proposal, place: int | None) -> Feed:
    sequence = work.sequence
    token_ids = sequence.token_ids[sequence.cached : work.end]
    drawn = 0 if place is None else proposal.lengths[place] + 1
    drafted = proposal.on_device(place) if place is not None and drawn > 1 else None
    return Feed(
        token_ids, sequence.cached, work.blocks, drawn, _scored(sequence, work.end), drafted
    )


def _scored(sequence: Sequence, end: int) -> range:
    """Position p scores token p + 1. What was scored before a preemption is not scored again."""
    if sequence.params.prompt_logprobs is None:
        return range(0)
    return range(len(sequence.prompt_logprobs) - 1, min(len(sequence.prompt_ids) - 1, end))


def _queue_logprobs(
    batch: list[Work],
    feeds: list[Feed],
    drawn: Tensor,
    scored: Tensor,
    draws: Draws,
    readback: Readback,
) -> list[_Pending]:
    pending, start = [], 0
    prompt_logits = scored.split([len(feed.scored) for feed in feeds])
    for work, feed, logits in zip(batch, feeds, prompt_logits, strict=True):
        params, end = work.sequence.params, start + feed.drawn
        scored_ids = [work.sequence.prompt_ids[position + 1] for position in feed.scored]
        of_prompt = of_output = None
        if scored_ids:
            chosen = as_longs(scored_ids, logits.device)
            of_prompt = PendingLogprobs(logits, chosen, params.prompt_logprobs or 0, readback)
        if feed.drawn and params.logprobs is not None:
            chosen = draws.safe_ids[start:end]
            of_output = PendingLogprobs(drawn[start:end], chosen, params.logprobs, readback)
        pending.append(_Pending(range(start, end), scored_ids, of_prompt, of_output))
        start = end
    return pending
