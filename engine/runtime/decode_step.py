"""One step's tensor work. Prefill, decode and verification are the same call."""

from collections.abc import Iterator
from dataclasses import dataclass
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
from engine.spec_decode.proposal import Proposal, Proposer
from engine.spec_decode.verify import Verified, rows_to_verify, verify, within_grammars
from engine.text.detokenizer import Vocabulary


class StepOutput(NamedTuple):
    verified: Verified
    logprobs: list[Logprobs]  # of each token, if they were asked for
    prompt_logprobs: list[Logprobs]


@dataclass(frozen=True)
class DecodeStep:
    target: ModelRunner
    proposer: Proposer | None
    running: RunningBatch
    vocabulary: Vocabulary
    candidate_window: int | None  # None verifies exactly

    def run(self, batch: list[ScheduledSequence]) -> list[StepOutput]:
        readback, sampling = Readback(), [each for each in batch if each.samples]
        places = {each.sequence: place for place, each in enumerate(sampling)}
        self.running.update(list(places), max(each.lookahead for each in batch))
        proposal = Proposal([0] * len(sampling), self.target.device)
        if self.proposer:
            proposal = self.proposer.propose(sampling, self.running, readback)
        proposal, bitmask = within_grammars(sampling, proposal, self.target.vocab_size)

        chunks = [_chunk(each, proposal, places.get(each.sequence)) for each in batch]
        rows = rows_to_verify(self.running, proposal, self.candidate_window)
        logits, sampled = self.target.sample(chunks, rows, bitmask, readback)
        pending = [*_queue_logprobs(batch, chunks, logits, sampled, readback)]

        # All is queued by now, so the first thing read is the step's one wait for the device.
        outputs = []
        for scheduled, (first_row, of_output, of_prompt) in zip(batch, pending, strict=True):
            verified = Verified()
            if (place := places.get(scheduled.sequence)) is not None:
                verified = verify(sampled, first_row, proposal.read(place))
                if self.proposer:
                    self.proposer.roll_back(scheduled, verified.accepted)
            outputs.append(self._with_logprobs(verified, of_output, of_prompt))
        return outputs

    def _with_logprobs(
        self,
        verified: Verified,
        of_output: PendingLogprobs | None,
        of_prompt: PendingLogprobs | None,
    ) -> StepOutput:
        output = StepOutput(verified, [], [])
        try:
            if of_prompt:
                output.prompt_logprobs.extend(of_prompt.read(self.vocabulary))
            if of_output:
                output.logprobs.extend(of_output.read(self.vocabulary, verified.tokens))
        except RowError as error:
            verified.error = str(error)
            verified.keep(len(output.logprobs))
        return output


def _chunk(scheduled: ScheduledSequence, proposal: Proposal, place: int | None) -> SequenceChunk:
    sequence, end = scheduled.sequence, scheduled.end
    sampled = 0 if place is None else proposal.lengths[place] + 1
    drafted = proposal.on_device(place) if place is not None and sampled > 1 else None
    token_ids, scored = sequence.token_ids[sequence.cached : end], sequence.positions_to_score(end)
    return SequenceChunk(
        token_ids, sequence.cached, scheduled.table.blocks, sampled, scored, drafted
    )


def _queue_logprobs(
    batch: list[ScheduledSequence],
    chunks: list[SequenceChunk],
    logits: Tensor,
    sampled: SampledTokens,
    readback: Readback,
) -> Iterator[tuple[int, PendingLogprobs | None, PendingLogprobs | None]]:
    """For each sequence: its first row of logits, and the logprobs of its output and its prompt."""
    row, scored_row = 0, len(sampled.safe_ids)
    for scheduled, chunk in zip(batch, chunks, strict=True):
        sequence, of_output, of_prompt = scheduled.sequence, None, None
        if chunk.sampled and (count := sequence.params.logprobs) is not None:
            own = slice(row, row + chunk.sampled)
            of_output = PendingLogprobs(logits[own], sampled.safe_ids[own], count, readback)
        if chunk.scored:
            ids = as_longs((sequence.prompt_ids[at + 1] for at in chunk.scored), logits.device)
            own, count = slice(scored_row, scored_row + len(ids)), sequence.params.prompt_logprobs
            of_prompt = PendingLogprobs(logits[own], ids, count or 0, readback)
        yield row, of_output, of_prompt
        row, scored_row = row + chunk.sampled, scored_row + len(chunk.scored)
