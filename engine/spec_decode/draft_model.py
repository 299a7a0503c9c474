"""Proposes tokens with a second, smaller model.

It samples with the target's settings and the target's noise, so where the two models roughly agree,
they draw the same token. Only this file writes a block table's `draft_cached`.
"""

from torch import Tensor

from engine.modeling.forward_batch import BLOCK_SIZE, SequenceChunk
from engine.modeling.model_runner import ModelRunner
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.proposal import Proposal
from engine.structured.bitmask import as_bitmask

RING_CHUNK_TOKENS = 256  # the most of one sequence in a pass, where windows go round a ring


class DraftModel:
    guess = 0.75  # of its acceptance rate, until that is measured

    def __init__(
        self,
        runner: ModelRunner,
        context: int,
        step_tokens: int,
        blocks: BlockManager,
        early_stop: EarlyStop | None,
        is_bounded: bool,
    ) -> None:
        """With `early_stop`, reading what it samples costs no wait. If it `is_bounded`, it has
        windows or recurrent state, which no other sequence can fill for this one."""
        self._is_bounded = is_bounded
        self._runner, self._context, self._step_tokens = runner, context, step_tokens
        self._blocks, self.early_stop = blocks, early_stop

    def most(self, scheduled: ScheduledSequence) -> int:
        """The tokens that it can draft for this sequence now."""
        if scheduled.sequence.masks and not self.early_stop:  # masks would wait for its tokens
            return 0
        return max(0, self._context + 1 - scheduled.end)

    def lag(self, batch: list[ScheduledSequence]) -> int:
        """About how many tokens it must prefill before it can draft for these."""
        self._share_blocks(batch)
        lacking = sum(each.end - each.table.draft_cached for each in batch)
        # A shared block is read once.
        return lacking if self._is_bounded else min(lacking, self._blocks.held_tokens)

    def propose(
        self,
        batch: list[ScheduledSequence],
        places: list[int],
        proposal: Proposal,
        running: RunningBatch,
        readback: Readback,
    ) -> None:
        """Fills in the proposal at these places. Nothing here waits for the device."""
        self._catch_up([batch[place] for place in places])
        for count in range(max(proposal.lengths[place] for place in places)):
            bitmask = self._masks(batch, places, proposal, count)
            places = [place for place in places if count < proposal.lengths[place]]
            if not places:
                break
            chunks = [self._next_chunk(batch[place], count) for place in places]
            last = proposal.at((place, count - 1) for place in places) if count else None
            logits = self._runner.forward(chunks, last)
            rows = running.rows([(place, count) for place in places])
            sampled = self._runner.sample(logits, rows, bitmask, readback)
            running.write_drafted(rows, sampled.safe_ids)
            proposal.extend(places, sampled)
            if self.early_stop and self.early_stop.ends_draft(logits, sampled.safe_ids, bitmask):
                proposal.lengths[0] = count + 1
                break

    def roll_back(self, scheduled: ScheduledSequence, accepted: int) -> None:
        """Forgets the drafted tokens after these."""
        scheduled.table.draft_cached = min(scheduled.table.draft_cached, scheduled.end + accepted)

    def _masks(
        self, batch: list[ScheduledSequence], places: list[int], proposal: Proposal, count: int
    ) -> Tensor | None:
        """For the token after `count` drafted ones. A draft that its grammar ends gets none."""
        if not any(batch[place].sequence.masks for place in places):
            return None
        drafts, masks = proposal.token_ids[:, :count].tolist(), []
        for place in places:
            if count < proposal.lengths[place]:
                if mask := batch[place].sequence.masks_along(drafts[place])[count:]:
                    masks += mask
                else:
                    proposal.lengths[place] = count
        return as_bitmask(masks, self._runner.gate.vocab_size, proposal.device)

    def _share_blocks(self, batch: list[ScheduledSequence]) -> None:
        """Lists the blocks that each has filled for the draft, and skips those that others have."""
        if self._is_bounded:
            return
        for table in (each.table for each in batch):
            filled = table.draft_cached // BLOCK_SIZE
            self._blocks.drafted.update(table.blocks[:filled])
            while table.blocks[filled] in self._blocks.drafted:
                filled += 1
                table.draft_cached = filled * BLOCK_SIZE

    def _catch_up(self, batch: list[ScheduledSequence]) -> None:
        """Prefills the whole blocks that its cache lacks. A shared one is computed once."""
        while True:
            self._share_blocks(batch)
            chunks, budget = dict[int, SequenceChunk](), self._step_tokens
            for place, scheduled in enumerate(batch):
                table = scheduled.table
                start = table.draft_cached
                most = min(RING_CHUNK_TOKENS, budget) if table.draft.window else budget
                end = min(scheduled.end - 1, start + most) // BLOCK_SIZE * BLOCK_SIZE
                key = place if self._is_bounded else table.blocks[start // BLOCK_SIZE]
                if end - start >= BLOCK_SIZE and key not in chunks:
                    chunks[key] = self._placed(scheduled, self._known_chunk(scheduled, end, 0), end)
                    budget -= end - start
            if not chunks:
                return
            self._runner.forward([*chunks.values()])

    def _next_chunk(self, scheduled: ScheduledSequence, count: int) -> SequenceChunk:
        table = scheduled.table
        if count:
            chunk = SequenceChunk([], table.draft_cached, table.blocks, sampled=1, drafted=1)
            table.draft_cached += 1
        else:
            chunk = self._known_chunk(scheduled, scheduled.end, sampled=1)
        return self._placed(scheduled, chunk, scheduled.end)

    def _placed(
        self, scheduled: ScheduledSequence, chunk: SequenceChunk, known: int
    ) -> SequenceChunk:
        return scheduled.table.draft.place(chunk, known)

    def _known_chunk(self, scheduled: ScheduledSequence, end: int, sampled: int) -> SequenceChunk:
        start, scheduled.table.draft_cached = scheduled.table.draft_cached, end
        # With no tokenizer to bound both, the target may know ids that the draft lacks. Any
        # stand-in will do, since a poor draft costs only time.
        size, token_ids = self._runner.vocab_size, scheduled.sequence.token_ids[start:end]
        legal = [token if token < size else 0 for token in token_ids]
        return SequenceChunk(legal, start, scheduled.table.blocks, sampled)


class SelfDraft(DraftModel):
    """A copy of the target that works in the target's cache, so it never reads a prompt.

    It writes only the slots of this step's tokens, which the target writes again before it reads,
    and it settles only tokens that the target has computed.
    """

    guess = 0.9

    def most(self, scheduled: ScheduledSequence) -> int:
        return super().most(scheduled) if scheduled.sequence.generated else 0

    def lag(self, batch: list[ScheduledSequence]) -> int:
        return 0

    def _catch_up(self, batch: list[ScheduledSequence]) -> None:
        for scheduled in batch:
            scheduled.table.draft_cached = scheduled.sequence.cached

    def _placed(
        self, scheduled: ScheduledSequence, chunk: SequenceChunk, known: int
    ) -> SequenceChunk:
        return scheduled.table.target.place(chunk, scheduled.sequence.cached)
