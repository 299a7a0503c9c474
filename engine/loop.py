"""The step loop: schedule, decode, record."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from engine.blocks import BlockPool
from engine.decoder import Decoder, Outcome
from engine.results import Stats
from engine.scheduler import Scheduler, Work
from engine.sequence import Sequence


@dataclass
class StepLoop:
    decoder: Decoder
    pool: BlockPool
    max_batch_size: int
    draft_tokens: int  # read anew for each step
    stats: Stats

    def run(self, sequences: Iterator[Sequence]) -> Iterator[None]:
        """Finishes the sequences, and yields after each step. Abandoning it leaves no trace."""
        with closing(Scheduler(self.pool, self.max_batch_size, sequences)) as scheduler:
            while batch := scheduler.schedule(self.draft_tokens):
                for work, outcome in zip(batch, self.decoder.decode(batch), strict=True):
                    self._record(work, outcome)
                    if work.sequence.finish_reason:
                        scheduler.retire(work.sequence)
                yield

    def _record(self, work: Work, outcome: Outcome) -> None:
        sequence = work.sequence
        sequence.prompt_logprobs += outcome.prompt_logprobs
        for token, logprobs in outcome.tokens:
            sequence.append(token, logprobs)
            if sequence.finish_reason:
                break
        else:
            if outcome.error:
                sequence.fail(outcome.error)
            elif sequence.room == 0 and work.end == len(sequence.token_ids):
                sequence.finish("length")  # it asked for no tokens, and its prompt is scored

        emitted = sequence.token_ids[work.end :] if outcome.tokens else []
        accepted = sum(
            ours == drafted for ours, drafted in zip(emitted, outcome.draft, strict=False)
        )
        # What lies past the accepted tokens is stale in both caches.
        sequence.cached = work.end + accepted
        sequence.draft_cached = min(sequence.draft_cached, sequence.cached)

        # Drafted tokens past the end of the text were neither right nor wrong.
        drafted = len(outcome.draft) if accepted < len(emitted) else accepted
        for counter in (sequence, self.stats):
            counter.drafted_tokens += drafted
            counter.accepted_tokens += accepted
        self.stats.generated_tokens += len(emitted)
