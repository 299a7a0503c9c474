"""All of an engine's proposers, and its draft model if it has one. Each sequence takes one."""

import torch

from engine.sampling.packing import as_longs
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.draft_length import AutoDraftLength
from engine.spec_decode.draft_model import DraftModel
from engine.spec_decode.proposal import Proposal
from engine.spec_decode.proposer import Proposer
from engine.spec_decode.verify import Verified


class Drafter:
    """With no `rule`, every draft is as long as it can be.

    A sequence drafts at most `most` tokens, and a step verifies at most `most_verified` rows.
    """

    def __init__(
        self,
        proposers: list[Proposer],
        model: DraftModel | None,
        rule: AutoDraftLength | None,
        blocks: BlockManager,
        most: int,
        most_verified: int | None,
        device: torch.device,
    ) -> None:
        self.proposers, self.model, self.rule = proposers, model, rule
        self._blocks, self._device = blocks, device
        self._most, self._most_verified = most, most_verified

    def plan(self, batch: list[ScheduledSequence]) -> None:
        """Sets each sequence's `lookahead`, and its `draft` unless the model is to draw that."""
        most = self._most
        if self._most_verified:
            most = min(most, max(0, self._most_verified // len(batch) - 1))
        if not self.rule:
            for each in batch:
                self._plan_longest(each, min(each.lookahead, most))
        elif self.rule.begin(batch) and most:
            self.rule.choose(batch, most, self.proposers)
            for each in batch:
                if each.lookahead:
                    each.lookahead = self._blocks.room_to_draft(each.sequence, each.lookahead)

    def propose(
        self, batch: list[ScheduledSequence], running: RunningBatch, readback: Readback
    ) -> Proposal:
        """As planned, for the sequences that sample. Nothing here waits for the device."""
        known = {place: x.draft[: x.lookahead] for place, x in enumerate(batch) if x.draft}
        proposal = Proposal([each.lookahead for each in batch], self._device, known)
        if running.keeps_history and any(known.values()):
            cells = [(place, at) for place, draft in known.items() for at in range(len(draft))]
            token_ids = as_longs((known[place][at] for place, at in cells), self._device)
            running.write_drafted(running.rows(cells), token_ids)
        if places := [place for place, x in enumerate(batch) if x.lookahead and not x.draft]:
            assert self.model
            self.model.propose(batch, places, proposal, running, readback)
            if self.rule:
                self.rule.model_has_drafted()
        return proposal

    def roll_back(self, scheduled: ScheduledSequence, accepted: int) -> None:
        if self.model:
            self.model.roll_back(scheduled, accepted)

    def observe(self, batch: list[ScheduledSequence], outputs: list[Verified]) -> None:
        """Call it once the sequences have their new tokens."""
        if self.rule:
            self.rule.observe(batch, outputs)
        for sequence in [each.sequence for each in batch if each.sequence.finish_reason]:
            for proposer in self.proposers:
                proposer.finish(sequence)

    def _plan_longest(self, scheduled: ScheduledSequence, most: int) -> None:
        scheduled.lookahead = min(most, self.model.most(scheduled)) if self.model else 0
        if most and self.proposers and not scheduled.lookahead:
            offers = (each.offer(scheduled.sequence, most) for each in self.proposers)
            best = max(offers, key=lambda offer: sum(offer.chances))
            scheduled.draft, scheduled.lookahead = best.token_ids, len(best.token_ids)
