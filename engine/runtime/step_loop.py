"""The step loop: schedule, decode, record."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from engine.outputs import Stats
from engine.runtime.decode_step import DecodeStep, StepOutput
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.scheduler import ScheduledSequence, Scheduler
from engine.scheduling.sequence import Sequence
from engine.spec_decode.draft_length import AutoDraftLength
from engine.system.threads import torch_threads


@dataclass
class StepLoop:
    decode_step: DecodeStep
    block_manager: BlockManager
    max_batch_size: int
    draft_tokens: int  # the most that a sequence drafts in a step
    draft_length: AutoDraftLength | None
    stats: Stats
    is_torch_serial: bool  # true where our kernels do the heavy work

    def run(self, sequences: Iterator[Sequence | None]) -> Iterator[list[Sequence]]:
        """Yields after each step, with those that it finished. Abandoning it leaves no trace."""
        with closing(
            Scheduler(self.block_manager, self.max_batch_size, sequences, self.stats)
        ) as scheduler:
            while batch := scheduler.schedule(self.draft_tokens):
                if self.draft_length:
                    batch = self.draft_length.trim(batch)
                with torch_threads(self.is_torch_serial):
                    outputs = self.decode_step.decode(batch)
                for scheduled, output in zip(batch, outputs, strict=True):
                    self._record(scheduled, output)
                if self.draft_length:
                    self.draft_length.observe(batch)
                finished = [
                    scheduled.sequence for scheduled in batch if scheduled.sequence.finish_reason
                ]
                for sequence in finished:
                    scheduler.retire(sequence)
                yield finished

    def _record(self, scheduled: ScheduledSequence, output: StepOutput) -> None:
        sequence = scheduled.sequence
        sequence.prompt_logprobs += output.prompt_logprobs
        for token, logprobs in output.tokens:
            sequence.append(token, logprobs)
            if sequence.finish_reason:
                break
        else:
            if output.error:
                sequence.fail(output.error)
            elif sequence.room == 0 and scheduled.end == len(sequence.token_ids):
                sequence.finish("length")  # it asked for no tokens, and its prompt is scored

        emitted = sequence.token_ids[scheduled.end :] if output.tokens else []
        accepted = sum(
            ours == drafted for ours, drafted in zip(emitted, output.draft, strict=False)
        )
        # What lies past the accepted tokens is stale in both caches.
        sequence.cached = scheduled.end + accepted
        sequence.draft_cached = min(sequence.draft_cached, sequence.cached)
        if (output.tokens or sequence.finish_reason) and not output.error:
            self.block_manager.publish(sequence)

        # Drafted tokens past the end of the text were neither right nor wrong.
        drafted = len(output.draft) if accepted < len(emitted) else accepted
        for counter in (sequence, self.stats):
            counter.drafted_tokens += drafted
            counter.accepted_tokens += accepted
        self.stats.generated_tokens += len(emitted)
