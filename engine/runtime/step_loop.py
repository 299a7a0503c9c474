"""The step loop: schedule, decode, record."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from engine.outputs import Stats
from engine.runtime.decode_step import Decoder, Outcome
from engine.scheduling.block_manager import BlockPool
from engine.scheduling.scheduler import Scheduler, Work
from engine.scheduling.sequence import Sequence
from engine.spec_decode.draft_length import AutoLength
from engine.system.threads import torch_threads


@dataclass
class StepLoop:
    decoder: Decoder
    pool: BlockPool
    max_batch_size: int
    draft_tokens: int  # the most that a sequence drafts in a step
    auto_length: AutoLength | None
    stats: Stats
    is_torch_serial: bool  # true where our kernels do the heavy work

    def run(self, sequences: Iterator[Sequence | None]) -> Iterator[list[Sequence]]:
        """Yields after each step, with those that it finished. Abandoning it leaves no trace."""
        with closing(Scheduler(self.pool, self.max_batch_size, sequences, self.stats)) as scheduler:
            while batch := scheduler.schedule(self.draft_tokens):
                if self.auto_length:
                    batch = self.auto_length.trim(batch)
                with torch_threads(self.is_torch_serial):
                    outcomes = self.decoder.decode(batch)
                for work, outcome in zip(batch, outcomes, strict=True):
                    self._record(work, outcome)
                if self.auto_length:
                    self.auto_length.observe(batch)
                finished = [work.sequence for work in batch if work.sequence.finish_reason]
                for sequence in finished:
                    scheduler.retire(sequence)
                yield finished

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
        if (outcome.tokens or sequence.finish_reason) and not outcome.error:
            self.pool.publish(sequence)

        # Drafted tokens past the end of the text were neither right nor wrong.
        drafted = len(outcome.draft) if accepted < len(emitted) else accepted
        for counter in (sequence, self.stats):
            counter.drafted_tokens += drafted
            counter.accepted_tokens += accepted
        self.stats.generated_tokens += len(emitted)
