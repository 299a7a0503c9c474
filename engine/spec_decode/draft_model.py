"""Proposes tokens with a second, smaller model.

It draws with the target's settings and the target's noise, so where the two models roughly agree,
they draw the same token.
"""

import torch
from torch import Tensor

from engine.modeling.attention import Feed
from engine.modeling.runner import Runner
from engine.sampling.gate import Gate, first_illegal
from engine.scheduler import STEP_TOKENS, Work
from engine.spec_decode.verify import row_after


class DraftModel:
    def __init__(self, runner: Runner, context: int, gate: Gate, target_vocab_size: int) -> None:
        self._runner = runner
        self._context = context
        self._gate = gate
        self._target_vocab_size = target_vocab_size

    def propose(self, batch: list[Work]) -> list[list[int]]:
        """At most `lookahead` tokens for each sequence."""
        drafts: list[list[int]] = [[] for _ in batch]
        active = [pair for pair in zip(batch, drafts, strict=True) if self._wants_more(*pair)]
        for work, _ in active:
            self._catch_up(work)
        while active:
            feeds = [self._feed(work, work.end, draft, drawn=1) for work, draft in active]
            logits, _ = self._runner.forward(feeds)
            rows = [row_after(work.sequence, draft) for work, draft in active]
            draws = self._gate.draw(self._as_wide_as_target(logits), rows)
            extended = []
            for row, (work, draft) in enumerate(active):
                if (token := draws.drafted_token(row)) is not None:
                    draft.append(token)
                    extended.append((work, draft))
            active = [pair for pair in extended if self._wants_more(*pair)]
        return drafts

    def _wants_more(self, work: Work, draft: list[int]) -> bool:
        return len(draft) < work.lookahead and work.end + len(draft) <= self._context

    def _catch_up(self, work: Work) -> None:
        """Feeds a long prompt, or tokens of steps with no drafting, in chunks."""
        while (end := work.sequence.draft_cached + STEP_TOKENS) < work.end:
            self._runner.forward([self._feed(work, end, [], drawn=0)])

    def _feed(self, work: Work, end: int, draft: list[int], drawn: int) -> Feed:
        """What the draft's cache lacks of the tokens up to `end` and the draft, now counted in."""
        sequence = work.sequence
        start = sequence.draft_cached
        token_ids = sequence.token_ids[start:end] + draft[max(0, start - end) :]
        sequence.draft_cached += len(token_ids)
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
