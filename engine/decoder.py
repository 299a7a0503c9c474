"""One step's tensor work. Prefill, decoding and verification are the same call."""

from dataclasses import dataclass, field

from torch import Tensor

from engine.detokenizer import Vocabulary
from engine.logprobs import logprobs_at
from engine.modeling.attention import Feed
from engine.modeling.runner import Runner
from engine.results import Logprobs
from engine.sampling.gate import Draws, Gate, RowError
from engine.scheduler import Work
from engine.sequence import Sequence
from engine.spec_decode.draft_model import DraftModel
from engine.spec_decode.verify import rows_to_verify, verified_tokens


@dataclass
class Outcome:
    """What a step made of one sequence. An error comes after all of its tokens."""

    draft: list[int]
    tokens: list[tuple[int, Logprobs | None]] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Decoder:
    target: Runner
    draft_model: DraftModel | None
    gate: Gate
    vocabulary: Vocabulary

    def decode(self, batch: list[Work]) -> list[Outcome]:
        drafts = self.draft_model.propose(batch) if self.draft_model else [[] for _ in batch]
        feeds, rows = [], []
        for work, draft in zip(batch, drafts, strict=True):
            feeds.append(_feed(work, draft))
            if work.draws:
                rows += rows_to_verify(work.sequence, draft)

        drawn, scored = self.target.forward(feeds)
        draws = self.gate.draw(drawn, rows)

        outcomes, first_row = [Outcome(draft) for draft in drafts], 0
        prompt_logits = scored.split([len(feed.scored) for feed in feeds])
        for work, feed, logits, outcome in zip(batch, feeds, prompt_logits, outcomes, strict=True):
            try:
                self._score_prompt(work.sequence, feed.scored, logits, outcome)
                if work.draws:
                    self._read_tokens(work.sequence, draws, drawn, first_row, outcome)
            except RowError as error:
                outcome.error = str(error)
            first_row += feed.drawn
        return outcomes

    def _score_prompt(
        self, sequence: Sequence, positions: range, logits: Tensor, outcome: Outcome
    ) -> None:
        count = sequence.params.prompt_logprobs or 0
        for position, row in zip(positions, logits, strict=True):
            chosen = sequence.prompt_ids[position + 1]
            outcome.prompt_logprobs.append(logprobs_at(row, chosen, count, self.vocabulary))

    def _read_tokens(
        self, sequence: Sequence, draws: Draws, logits: Tensor, first_row: int, outcome: Outcome
    ) -> None:
        count = sequence.params.logprobs
        for row, token in enumerate(verified_tokens(draws, first_row, outcome.draft), first_row):
            logprobs = None
            if count is not None:
                logprobs = logprobs_at(logits[row], token, count, self.vocabulary)
            outcome.tokens.append((token, logprobs))


def _feed(work: Work, draft: list[int]) -> Feed:
    sequence = work.sequence
    scored = range(0)
    if sequence.params.prompt_logprobs is not None:
        # Position p scores token p + 1. What was scored before a preemption is not scored again.
        scored = range(
            len(sequence.prompt_logprobs) - 1, min(len(sequence.prompt_ids) - 1, work.end)
        )
    token_ids = sequence.token_ids[sequence.cached : work.end] + draft
    return Feed(
        token_ids, sequence.cached, work.blocks, len(draft) + 1 if work.draws else 0, scored
    )
