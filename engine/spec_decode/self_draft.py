"""Proposes tokens with a copy of the target, which uses the target's own cache.

So it never reads a prompt. It writes only the slots of this step's tokens, and the target writes
each of those again before it reads any.
"""

from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.draft_model import DraftModel


class SelfDraft(DraftModel):
    guesses: tuple[float, ...] = (0.95,)

    def match(self, scheduled: ScheduledSequence) -> int:
        return int(scheduled.sequence.generated > 0)

    def lag(self, batch: list[ScheduledSequence]) -> int:
        return 0

    def _catch_up(self, batch: list[ScheduledSequence]) -> None:
        for scheduled in batch:
            scheduled.sequence.draft_cached = scheduled.sequence.cached
