"""Proposes tokens with a second, smaller model.

It draws with the target's settings and the target's noise, so where the two models roughly agree,
they draw the same token.
"""

from torch import Tensor

from engine.drawer import Drawer
from engine.modeling.layout import Feed
from engine.running_batch import RunningBatch
from engine.sampling.gate import first_illegal
from engine.sampling.readback import Readback
from engine.scheduler import STEP_TOKENS, Work
from engine.spec_decode.proposal import Proposal


class DraftModel:
    def __init__(self, drawer: Drawer, context: int) -> None:
        self._drawer, self._runner = drawer, drawer.runner
        self._context = context

    def propose(self, batch: list[Work], running: RunningBatch, readback: Readback) -> Proposal:
        """At most `lookahead` tokens for each sequence. Nothing here waits for the device."""
        lengths = [max(0, min(work.lookahead, self._context + 1 - work.end)) for work in batch]
        proposal = Proposal(lengths, self._runner.device)
        for count in range(max(lengths, default=0)):
            places = [place for place, length in enumerate(lengths) if count < length]
            feeds = [self._feed(batch[p], proposal.token_ids[p, :count]) for p in places]
            rows = running.rows([(place, count) for place in places])
            _, draws = self._drawer.draw(feeds, rows, readback)
            running.write_drafted(rows, draws.safe_ids)
            proposal.extend(places, draws)
        return proposal

    def _feed(self, work: Work, drafted: Tensor) -> Feed:
        """What the draft's cache lacks of the sequence and its drafted tokens, now counted in."""
        sequence = work.sequence
        if len(drafted):
            sequence.draft_cached += 1
            return Feed([], sequence.draft_cached - 1, work.blocks, drawn=1, drafted=drafted[-1:])
        # A long prompt, or the tokens of steps with no drafting, go in chunks.
        while (end := sequence.draft_cached + STEP_TOKENS) < work.end:
            self._runner.forward([self._feed_known(work, end, drawn=0)])
        return self._feed_known(work, work.end, drawn=1)

    def _feed_known(self, work: Work, end: int, drawn: int) -> Feed:
        start, work.sequence.draft_cached = work.sequence.draft_cached, end
        token_ids = work.sequence.token_ids[start:end]
        # With no tokenizer to bound both, the target may know ids that the draft lacks. Any
        # stand-in will do, since a poor draft costs only time.
        size = self._runner.vocab_size
        legal = [token if first_illegal([token], size) is None else 0 for token in token_ids]
        return Feed(legal, start, work.blocks, drawn)
