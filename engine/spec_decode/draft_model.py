"""Proposes tokens with a second, smaller model.

It draws with the target's settings and the target's noise, so where the two models roughly agree,
they draw the same token.
"""

import torch
from torch import Tensor

from engine.modeling.attention import Feed
from engine.modeling.runner import Runner
from engine.running_batch import RunningBatch
from engine.sampling.gate import Gate, first_illegal
from engine.sampling.readback import Readback
from engine.scheduler import STEP_TOKENS, Work
from engine.spec_decode.proposal import Proposal


class DraftModel:
    def __init__(self, runner: Runner, context: int, gate: Gate, target_vocab_size: int) -> None:
        self._runner = runner
        self._context = context
        self._gate = gate
        self._target_vocab_size = target_vocab_size

    def propose(self, batch: list[Work], running: RunningBatch, readback: Readback) -> Proposal:
        """At most `lookahead` tokens for each sequence. Nothing here waits for the device."""
        lengths = [max(0, min(work.lookahead, self._context + 1 - work.end)) for work in batch]
        proposal = Proposal(lengths, self._runner.model.device)
        in_both_models = min(self._runner.vocab_size, self._target_vocab_size)
        for count in range(max(lengths, default=0)):
            places = [place for place, length in enumerate(lengths) if count < length]
            feeds = [self._feed(batch[p], proposal.token_ids[p, :count]) for p in places]
            logits, _ = self._runner.forward(feeds)
            rows = running.rows([(place, count) for place in places])
            draws = self._gate.draw(self._as_wide_as_target(logits), rows, in_both_models, readback)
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

    def _as_wide_as_target(self, logits: Tensor) -> Tensor:
        """So that settings fit the row, and a drafted id fits the target."""
        missing = self._target_vocab_size - logits.shape[1]
        if missing <= 0:
            return logits[:, : self._target_vocab_size]
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
