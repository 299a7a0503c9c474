"""One step's tensor work. Prefill, decoding and verification are the same call."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from engine.modeling.forward_batch import SequenceChunk
from engine.modeling.model_runner import ModelRunner
from engine.outputs import Logprobs
from engine.runtime.logprobs import PendingLogprobs
from engine.sampling.gate import RowError, SampledTokens
from engine.sampling.packing import as_longs
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.scheduler import ScheduledSequence
from engine.scheduling.sequence import Sequence
from engine.spec_decode.proposal import Proposal, Proposer
from engine.spec_decode.verify import rows_to_verify, verified_tokens, within_grammars
from engine.text.detokenizer import Vocabulary


@dataclass
class StepOutput:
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
class DecodeStep:
    target: ModelRunner
    proposer: Proposer | None
    running: RunningBatch
    vocabulary: Vocabulary
    candidate_window: int | None  # None verifies exactly

    def decode(self, batch: list[ScheduledSequence]) -> list[StepOutput]:
        readback = Readback()
        sampling = [scheduled for scheduled in batch if scheduled.samples]
        places = {scheduled.sequence: place for place, scheduled in enumerate(sampling)}
        self.running.update(list(places), max(scheduled.lookahead for scheduled in batch))
        proposal = self._propose(sampling, readback)
        proposal, bitmask = within_grammars(sampling, proposal, self.target.gate.vocab_size)

        chunks = [
            _chunk(scheduled, proposal, places.get(scheduled.sequence)) for scheduled in batch
        ]
        rows = rows_to_verify(self.running, proposal, self.candidate_window)
        logits, sampled = self.target.sample(chunks, rows, bitmask, readback)
        drawn, scored = logits[: len(rows)], logits[len(rows) :]
        pending = _queue_logprobs(batch, chunks, drawn, scored, sampled, readback)

        # All is queued by now, so the first thing read is the step's one wait for the device.
        drafts = [
            proposal.read(places[scheduled.sequence]) if scheduled.samples else []
            for scheduled in batch
        ]
        return [self._read(sampled, *each) for each in zip(pending, drafts, strict=True)]

    def _propose(self, sampling: list[ScheduledSequence], readback: Readback) -> Proposal:
        if self.proposer is None:
            return Proposal([0] * len(sampling), self.target.device)
        return self.proposer.propose(sampling, self.running, readback)

    def _read(self, sampled: SampledTokens, pending: _Pending, draft: list[int]) -> StepOutput:
        output = StepOutput(draft)
        try:
            if pending.prompt_logprobs:
                for row, token in enumerate(pending.scored_ids):
                    logprobs = pending.prompt_logprobs.at(row, token, self.vocabulary)
                    output.prompt_logprobs.append(logprobs)
            if pending.rows:
                for row, token in enumerate(verified_tokens(sampled, pending.rows.start, draft)):
                    own = None
                    if pending.logprobs:
                        own = pending.logprobs.at(row, token, self.vocabulary)
                    output.tokens.append((token, own))
        except RowError as error:
            output.error = str(error)
        return output


def _chunk(scheduled: ScheduledSequence, proposal: Proposal, place: int | None) -> SequenceChunk:
    sequence = scheduled.sequence
    token_ids = sequence.token_ids[sequence.cached : scheduled.end]
    drawn = 0 if place is None else proposal.lengths[place] + 1
    drafted = proposal.on_device(place) if place is not None and drawn > 1 else None
    return SequenceChunk(
        token_ids,
        sequence.cached,
        scheduled.blocks,
        drawn,
        _scored(sequence, scheduled.end),
        drafted,
    )


def _scored(sequence: Sequence, end: int) -> range:
    """Position p scores token p + 1. What was scored before a preemption is not scored again."""
    if sequence.params.prompt_logprobs is None:
        return range(0)
    return range(len(sequence.prompt_logprobs) - 1, min(len(sequence.prompt_ids) - 1, end))


def _queue_logprobs(
    batch: list[ScheduledSequence],
    chunks: list[SequenceChunk],
    drawn: Tensor,
    scored: Tensor,
    sampled: SampledTokens,
    readback: Readback,
) -> list[_Pending]:
    pending, start = [], 0
    prompt_logits = scored.split([len(chunk.scored) for chunk in chunks])
    for scheduled, chunk, logits in zip(batch, chunks, prompt_logits, strict=True):
        params, end = scheduled.sequence.params, start + chunk.drawn
        scored_ids = [scheduled.sequence.prompt_ids[position + 1] for position in chunk.scored]
        of_prompt = of_output = None
        if scored_ids:
            chosen = as_longs(scored_ids, logits.device)
            of_prompt = PendingLogprobs(logits, chosen, params.prompt_logprobs or 0, readback)
        if chunk.drawn and params.logprobs is not None:
            chosen = sampled.safe_ids[start:end]
            of_output = PendingLogprobs(drawn[start:end], chosen, params.logprobs, readback)
        pending.append(_Pending(range(start, end), scored_ids, of_prompt, of_output))
        start = end
    return pending
