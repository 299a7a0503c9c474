"""One step's tensor work. Prefill, decode and verification are the same call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.modeling.forward_batch import SequenceChunk
from engine.modeling.model_runner import ModelRunner
from engine.outputs import Logprobs
from engine.runtime.logprobs import StepLogprobs
from engine.sampling.gate import RowError, SampledTokens
from engine.sampling.packing import as_longs
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.drafter import Drafter
from engine.spec_decode.proposal import Proposal
from engine.spec_decode.verify import Verified, cut_to_masks, rows_to_verify, verify
from engine.text.detokenizer import Vocabulary


@dataclass(frozen=True)
class DecodeStep:
    target: ModelRunner
    drafter: Drafter | None
    running: RunningBatch
    vocabulary: Vocabulary
    candidate_window: int | None  # None verifies exactly

    def run(self, batch: list[ScheduledSequence]) -> list[Verified]:
        readback, sampling = Readback(), [each for each in batch if each.samples]
        sequences = [each.sequence for each in sampling]
        lookahead = max([each.lookahead for each in batch])
        drafter = self.drafter if lookahead else None
        proposal = Proposal([0] * len(sampling), self.target.device)
        if drafter:
            self.running.update(sequences, lookahead)
            proposal = drafter.propose(sampling, self.running, readback)
        bitmask = cut_to_masks(sampling, proposal, self.target.vocab_size)

        chunks = _chunks(batch, proposal)
        logits = self.target.forward(chunks, proposal.unread())
        if not drafter:  # only now, so that a GPU works meanwhile
            self.running.update(sequences, 0)
        rows = rows_to_verify(self.running, proposal, self.candidate_window)
        sampled = self.target.sample(logits, rows, bitmask, readback)
        logprobs = self._queue_logprobs(batch, chunks, logits, sampled, readback)

        # All is queued by now, so the first thing read is the step's one wait for the device.
        outputs, place, row, scored_row = [], 0, 0, len(rows)
        for scheduled, chunk in zip(batch, chunks, strict=True):
            if chunk.sampled:
                verified = verify(sampled, row, proposal.read(place) if chunk.sampled > 1 else ())
                if drafter:
                    scheduled.lookahead = proposal.lengths[place]
                    drafter.roll_back(scheduled, verified.accepted)
                place += 1
            else:
                verified = Verified([])
            if logprobs:
                _read_logprobs(logprobs, scheduled, chunk.scored, row, scored_row, verified)
                scored_row += len(chunk.scored)
            row += chunk.sampled
            outputs.append(verified)
        return outputs

    def _queue_logprobs(
        self,
        batch: list[ScheduledSequence],
        chunks: list[SequenceChunk],
        logits: Tensor,
        sampled: SampledTokens,
        readback: Readback,
    ) -> StepLogprobs | None:
        counts, row, token_ids, scored_ids = dict[int, int](), 0, sampled.token_ids, list[int]()
        first_scored = len(token_ids)
        for scheduled, chunk in zip(batch, chunks, strict=True):
            sequence = scheduled.sequence
            if (count := sequence.params.logprobs) is not None:
                for own in range(row, row + chunk.sampled):
                    counts[own] = count
            row += chunk.sampled
            if (count := sequence.params.prompt_logprobs) is not None:
                for position in chunk.scored:
                    counts[first_scored + len(scored_ids)] = count
                    scored_ids.append(sequence.prompt_ids[position + 1])
        if not counts:
            return None
        if scored_ids:
            token_ids = torch.cat([token_ids, as_longs(scored_ids, logits.device)])
        logprobs = StepLogprobs(logits, self.target.logprob_table, self.vocabulary)
        logprobs.queue(counts, token_ids, readback)
        return logprobs


def _chunks(batch: list[ScheduledSequence], proposal: Proposal) -> list[SequenceChunk]:
    chunks, place = [], 0
    for scheduled in batch:
        sequence, end = scheduled.sequence, scheduled.end
        start = sequence.cached
        chunk = SequenceChunk(sequence.token_ids[start:end], start, scheduled.table.blocks)
        if sequence.params.prompt_logprobs is not None:
            chunk.scored = sequence.positions_to_score(end)
        if scheduled.samples:
            chunk.sampled = 1 + proposal.lengths[place]
            if place in proposal.known:
                chunk.token_ids = [*chunk.token_ids, *proposal.known[place]]
            else:
                chunk.drafted = proposal.lengths[place]
            place += 1
        chunks.append(scheduled.table.target.place(chunk, end))
    return chunks


def _read_logprobs(
    logprobs: StepLogprobs,
    scheduled: ScheduledSequence,
    scored: range,
    row: int,
    scored_row: int,
    verified: Verified,
) -> None:
    sequence, params = scheduled.sequence, scheduled.sequence.params
    of_output, of_prompt = list[Logprobs](), list[Logprobs]()
    verified.logprobs, verified.prompt_logprobs = of_output, of_prompt
    try:
        if scored:
            token_ids = sequence.prompt_ids[scored.start + 1 : scored.stop + 1]
            logprobs.read(scored_row, token_ids, params.prompt_logprobs or 0, of_prompt)
        if params.logprobs is not None:
            logprobs.read(row, verified.tokens, params.logprobs, of_output)
    except RowError as error:
        verified.error = str(error)
        verified.keep(len(of_output))
