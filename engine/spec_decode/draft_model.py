"""Proposes tokens with a second, smaller model.

It draws with the target's settings and the target's noise, so where the two models roughly agree,
they draw the same token.
"""

from torch import Tensor

from engine.modeling.forward_batch import BLOCK_SIZE, SequenceChunk
from engine.modeling.model_runner import ModelRunner
from engine.sampling.gate import first_illegal
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.scheduler import MAX_BATCHED_TOKENS, ScheduledSequence
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.proposal import Proposal
from engine.structured.bitmask import as_bitmask, masks_along


class DraftModel:
    guesses: tuple[float, ...] = (0.75,)

    def __init__(
        self,
        runner: ModelRunner,
        context: int,
        block_manager: BlockManager,
        early_stop: EarlyStop | None,
    ) -> None:
        """With `early_stop`, reading what it draws costs no wait."""
        self._runner = runner
        self._context, self._block_manager, self._early_stop = context, block_manager, early_stop

    def match(self, scheduled: ScheduledSequence) -> int:
        return int(scheduled.end <= self._context)

    def lag(self, batch: list[ScheduledSequence]) -> int:
        for scheduled in batch:
            self._block_manager.share_draft(scheduled.sequence)
        lacking = sum(scheduled.end - scheduled.sequence.draft_cached for scheduled in batch)
        return min(lacking, self._block_manager.held_tokens)  # a shared block is read once

    def propose(
        self, batch: list[ScheduledSequence], running: RunningBatch, readback: Readback
    ) -> Proposal:
        lengths = [
            min(scheduled.lookahead, self._context + 1 - scheduled.end)
            if self.match(scheduled)
            else 0
            for scheduled in batch
        ]
        proposal = Proposal(lengths, self._runner.device)
        self._catch_up(
            [scheduled for scheduled, length in zip(batch, lengths, strict=True) if length]
        )
        for count in range(max(lengths, default=0)):
            bitmask = self._steer(batch, proposal, count)
            places = [place for place, length in enumerate(proposal.lengths) if count < length]
            if not places:
                break
            chunks = [self._chunk(batch[place], proposal, place, count) for place in places]
            rows = running.rows([(place, count) for place in places])
            logits, sampled = self._runner.sample(chunks, rows, bitmask, readback)
            running.write_drafted(rows, sampled.safe_ids)
            proposal.extend(places, sampled)
            if self._early_stop and self._early_stop.ends_draft(logits, sampled.safe_ids, bitmask):
                proposal.lengths = [count + 1]
                break
        return proposal

    def _steer(
        self, batch: list[ScheduledSequence], proposal: Proposal, count: int
    ) -> Tensor | None:
        """The masks for the token after `count` drafted ones, and an end to drafts that have none.

        Where reading the drafted tokens would be a wait, only the first is steered.
        """
        if (count and not self._early_stop) or not any(
            scheduled.sequence.constraint for scheduled in batch
        ):
            return None
        drafts = proposal.token_ids[:, :count].tolist() if count else [[]] * len(batch)
        masks = []
        for place, (scheduled, draft) in enumerate(zip(batch, drafts, strict=True)):
            if count < proposal.lengths[place]:
                if mask := masks_along(scheduled.sequence.constraint, draft)[count:]:
                    masks += mask
                else:
                    proposal.lengths[place] = count
        return as_bitmask(masks, self._runner.gate.vocab_size, proposal.device)

    def _catch_up(self, batch: list[ScheduledSequence]) -> None:
        while chunks := self._lacking_blocks(batch):
            self._runner.forward(chunks)

    def _lacking_blocks(self, batch: list[ScheduledSequence]) -> list[SequenceChunk]:
        """The next chunk of prompts, and of what came while nothing was drafted.

        A block that several sequences share is fed for the first of them.
        """
        for scheduled in batch:
            self._block_manager.share_draft(scheduled.sequence)
        chunks: dict[int, SequenceChunk] = {}
        budget = MAX_BATCHED_TOKENS
        for scheduled in batch:
            start = scheduled.sequence.draft_cached
            end = min(scheduled.end - 1, start + budget) // BLOCK_SIZE * BLOCK_SIZE
            first = scheduled.blocks[start // BLOCK_SIZE]
            if end - start >= BLOCK_SIZE and first not in chunks:
                chunks[first] = self._known_chunk(scheduled, end, drawn=0)
                budget -= end - start
        return list(chunks.values())

    def _chunk(
        self, scheduled: ScheduledSequence, proposal: Proposal, place: int, count: int
    ) -> SequenceChunk:
        """What the draft's cache lacks of the sequence and `count` drafted tokens, counted in."""
        if not count:
            return self._known_chunk(scheduled, scheduled.end, drawn=1)
        scheduled.sequence.draft_cached += 1
        last = proposal.token_ids[place, count - 1 : count]
        return SequenceChunk(
            [], scheduled.sequence.draft_cached - 1, scheduled.blocks, drawn=1, drafted=last
        )

    def _known_chunk(self, scheduled: ScheduledSequence, end: int, drawn: int) -> SequenceChunk:
        start, scheduled.sequence.draft_cached = scheduled.sequence.draft_cached, end
        token_ids = scheduled.sequence.token_ids[start:end]
        # With no tokenizer to bound both, the target may know ids that the draft lacks. Any
        # stand-in will do, since a poor draft costs only time.
        size = self._runner.vocab_size
        legal = [token if first_illegal([token], size) is None else 0 for token in token_ids]
        return SequenceChunk(legal, start, scheduled.blocks, drawn)
