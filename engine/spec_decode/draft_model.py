"""Proposes tokens with a second, smaller model.

It draws with the target's settings and the target's noise, so where the two models roughly agree,
they draw the same token.
"""

from torch import Tensor

from engine.modeling.drawer import Drawer
from engine.modeling.forward_batch import Feed
from engine.sampling.gate import first_illegal
from engine.sampling.readback import Readback
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BLOCK_TOKENS, BlockPool
from engine.scheduling.scheduler import STEP_TOKENS, Work
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.proposal import Proposal
from engine.structured.bitmask import as_bitmask, masks_along


class DraftModel:
    guesses: tuple[float, ...] = (0.75,)

    def __init__(
        self, drawer: Drawer, context: int, pool: BlockPool, early_stop: EarlyStop | None
    ) -> None:
        """With `early_stop`, reading what it draws costs no wait."""
        self._drawer, self._runner = drawer, drawer.runner
        self._context, self._pool, self._early_stop = context, pool, early_stop

    def match(self, work: Work) -> int:
        return int(work.end <= self._context)

    def lag(self, batch: list[Work]) -> int:
        for work in batch:
            self._pool.share_draft(work.sequence)
        lacking = sum(work.end - work.sequence.draft_cached for work in batch)
        return min(lacking, self._pool.held_tokens)  # a shared block is read once

    def propose(self, batch: list[Work], running: RunningBatch, readback: Readback) -> Proposal:
        lengths = [
            min(work.lookahead, self._context + 1 - work.end) if self.match(work) else 0
            for work in batch
        ]
        proposal = Proposal(lengths, self._runner.device)
        self._catch_up([work for work, length in zip(batch, lengths, strict=True) if length])
        for count in range(max(lengths, default=0)):
            bitmask = self._steer(batch, proposal, count)
            places = [place for place, length in enumerate(proposal.lengths) if count < length]
            if not places:
                break
            feeds = [self._feed(batch[place], proposal, place, count) for place in places]
            rows = running.rows([(place, count) for place in places])
            logits, draws = self._drawer.draw(feeds, rows, bitmask, readback)
            running.write_drafted(rows, draws.safe_ids)
            proposal.extend(places, draws)
            if self._early_stop and self._early_stop.ends_draft(logits, draws.safe_ids, bitmask):
                proposal.lengths = [count + 1]
                break
        return proposal

    def _steer(self, batch: list[Work], proposal: Proposal, count: int) -> Tensor | None:
        """The masks for the token after `count` drafted ones, and an end to drafts that have none.

        Where reading the drafted tokens would be a wait, only the first is steered.
        """
        if (count and not self._early_stop) or not any(work.sequence.constraint for work in batch):
            return None
        drafts = proposal.token_ids[:, :count].tolist() if count else [[]] * len(batch)
        masks = []
        for place, (work, draft) in enumerate(zip(batch, drafts, strict=True)):
            if count < proposal.lengths[place]:
                if mask := masks_along(work.sequence.constraint, draft)[count:]:
                    masks += mask
                else:
                    proposal.lengths[place] = count
        return as_bitmask(masks, self._drawer.target_vocab_size, proposal.device)

    def _catch_up(self, batch: list[Work]) -> None:
        while feeds := self._lacking_blocks(batch):
            self._runner.forward(feeds)

    def _lacking_blocks(self, batch: list[Work]) -> list[Feed]:
        """The next chunk of prompts, and of what came while nothing was drafted.

        A block that several sequences share is fed for the first of them.
        """
        for work in batch:
            self._pool.share_draft(work.sequence)
        feeds: dict[int, Feed] = {}
        budget = STEP_TOKENS
        for work in batch:
            start = work.sequence.draft_cached
            end = min(work.end - 1, start + budget) // BLOCK_TOKENS * BLOCK_TOKENS
            first = work.blocks[start // BLOCK_TOKENS]
            if end - start >= BLOCK_TOKENS and first not in feeds:
                feeds[first] = self._feed_known(work, end, drawn=0)
                budget -= end - start
        return list(feeds.values())

    def _feed(self, work: Work, proposal: Proposal, place: int, count: int) -> Feed:
        """What the draft's cache lacks of the sequence and `count` drafted tokens, counted in."""
        if not count:
            return self._feed_known(work, work.end, drawn=1)
        work.sequence.draft_cached += 1
        last = proposal.token_ids[place, count - 1 : count]
        return Feed([], work.sequence.draft_cached - 1, work.blocks, drawn=1, drafted=last)

    def _feed_known(self, work: Work, end: int, drawn: int) -> Feed:
        start, work.sequence.draft_cached = work.sequence.draft_cached, end
        token_ids = work.sequence.token_ids[start:end]
        # With no tokenizer to bound both, the target may know ids that the draft lacks. Any
        # stand-in will do, since a poor draft costs only time.
        size = self._runner.vocab_size
        legal = [token if first_illegal([token], size) is None else 0 for token in token_ids]
        return Feed(legal, start, work.blocks, drawn)
