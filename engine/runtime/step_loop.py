"""The step loop: schedule, decode, record."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from engine.modeling.forward_batch import StepSize
from engine.outputs import Stats
from engine.runtime.decode_step import DecodeStep
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.scheduler import ScheduledSequence, Scheduler
from engine.scheduling.sequence import Sequence
from engine.spec_decode.drafter import Drafter
from engine.spec_decode.verify import Verified
from engine.system.threads import torch_threads


@dataclass
class StepLoop:
    decode_step: DecodeStep
    block_manager: BlockManager
    size: StepSize
    draft_tokens: int  # that each sequence is sure to have room for; 0 under auto
    drafter: Drafter | None
    stats: Stats
    is_torch_serial: bool  # true where our kernels do the heavy work
    threads: int | None

    def run(self, sequences: Iterator[Sequence | None]) -> Iterator[list[Sequence]]:
        """Yields after each step, with those that it finished. Abandoning it leaves no trace."""
        with closing(Scheduler(self.block_manager, self.size, sequences, self.stats)) as scheduler:
            while batch := scheduler.schedule(self.draft_tokens):
                if self.drafter:
                    self.drafter.plan(batch)
                with torch_threads(self.is_torch_serial, self.threads):
                    outputs = self.decode_step.run(batch)
                for scheduled, output in zip(batch, outputs, strict=True):
                    self._record(scheduled, output)
                if self.drafter:
                    self.drafter.observe(batch, outputs)
                finished = [each.sequence for each in batch if each.sequence.finish_reason]
                for sequence in finished:
                    scheduler.retire(sequence)
                yield finished

    def _record(self, scheduled: ScheduledSequence, verified: Verified) -> None:
        sequence, logprobs, count = scheduled.sequence, verified.logprobs, 0
        if verified.prompt_logprobs:
            sequence.prompt_logprobs += verified.prompt_logprobs
        for token in verified.tokens:
            sequence.append(token, logprobs[count] if logprobs else None)
            count += 1
            if sequence.finish_reason:
                verified.keep(count)
                break
        else:
            if verified.error:
                sequence.fail(verified.error)
            elif sequence.room == 0 and scheduled.end == sequence.to_compute:
                sequence.finish("length")  # it asked for no tokens, and its prompt is scored

        sequence.cached = scheduled.end + verified.accepted  # this rolls back the rejected tokens
        may_list = sequence.context_tokens or scheduled.table.has_unlisted_block(sequence.cached)
        if may_list and (count or sequence.finish_reason) and not verified.error:
            self.block_manager.publish(sequence)
        if verified.drafted:
            for counter in (sequence, self.stats):
                counter.drafted_tokens += verified.drafted
                counter.accepted_tokens += verified.accepted
        self.stats.generated_tokens += count
