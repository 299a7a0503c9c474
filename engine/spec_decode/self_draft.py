"""Proposes tokens with a copy of the target, which uses the target's own cache.

So it never reads a prompt. It writes only the slots of this step's tokens, and the target writes
each of those again before it reads any.
"""

from engine.scheduling.scheduler import Work
from engine.spec_decode.draft_model import DraftModel


class SelfDraft(DraftModel):
    guesses: tuple[float, ...] = (0.95,)

    def match(self, work: Work) -> int:
        return int(work.sequence.generated > 0)

    def lag(self, batch: list[Work]) -> int:
        return 0

    def _catch_up(self, batch: list[Work]) -> None:
        for work in batch:
            work.sequence.draft_cached = work.sequence.cached
