"""Splits a reply into its thought and its answer, as its tokens come."""

from typing import NamedTuple

from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.reasoning_parser import Phase, ReasoningParser, State

_BREAK = "\n\n"  # between two messages of one reply


class ReasoningRules(NamedTuple):
    """What the samples of a request share."""

    parser: ReasoningParser
    start: State
    budget: int | None
    needs_answer: bool  # a constraint or labels follow the thought

    def is_spent(self, state: State) -> bool:
        count = state.thought_tokens
        return count is not None and self.budget is not None and count >= self.budget

    def step(self, state: State, token_id: int) -> State:
        return self.parser.step(state, token_id, self.needs_answer)


class ReasoningDetokenizer:
    """Stands in for the answer's detokenizer, so stop strings never see the thought."""

    def __init__(
        self, rules: ReasoningRules, answer: Detokenizer, vocabulary: Vocabulary, skip_special: bool
    ) -> None:
        self.rules, self.state, self._answer = rules, rules.start, answer
        self._end = rules.parser.format.end
        self._thought = Detokenizer(vocabulary, [], skip_special=False)
        self._skipped = vocabulary.specials if skip_special else frozenset()
        self._thoughts = [""] if self.state.phase is Phase.THINKING else []
        self._held: list[int] = []  # the tokens since it became undecided
        self._count, self._has_text = 0, False
        self.answer_start: int | None = None  # in the output

    @property
    def text(self) -> str | None:
        return _BREAK.join(map(str.strip, self._thoughts)).strip() if self._thoughts else None

    def push(self, token_id: int) -> str:
        """What it adds to the answer."""
        before, self.state = self.state, self.rules.step(self.state, token_id)
        self._count += 1
        if before.phase is Phase.THINKING:
            return self._think(token_id)
        if before.phase is Phase.ANSWERING:
            return self._shown([token_id]) if self.state.phase is before.phase else _BREAK
        self._held.append(token_id)
        if self.state.phase is Phase.UNDECIDED:
            return ""
        held, self._held = self._held, []
        if self.state.phase is Phase.THINKING:
            self._thoughts.append(self.state.held)
            return ""
        if self.state.has_header:
            return self._begin_answer([])
        return self._begin_answer([token_id] if self.rules.needs_answer else held)

    def flush(self) -> str:
        """What only began like a marker is text after all."""
        held, self._held = self._held, []
        if self.state.phase is Phase.THINKING:
            self._thoughts[-1] += self._thought.flush()
        is_text = held and not (self.rules.needs_answer or self.rules.parser.format.final)
        return (self._begin_answer(held) if is_text else "") + self._answer.flush()

    def _think(self, token_id: int) -> str:
        if self.state.phase is Phase.THINKING:
            if token_id not in self._skipped:
                self._thoughts[-1] += self._thought.push(token_id)
            return ""
        whole = self._thoughts[-1] + self._thought.push(token_id) + self._thought.flush()
        self._thoughts[-1], _, rest = whole.partition(self._end)
        if self.state.phase is Phase.UNDECIDED:
            return ""
        self.answer_start, self._has_text = self._count - 1, True  # one token holds both
        return rest.lstrip()

    def _begin_answer(self, token_ids: list[int]) -> str:
        if self.answer_start is None:
            self.answer_start = self._count - len(token_ids)
        return self._shown(token_ids)

    def _shown(self, token_ids: list[int]) -> str:
        piece = "".join(map(self._answer.push, token_ids))
        if self._thoughts and not (self._has_text or self.rules.needs_answer):
            piece = piece.lstrip()  # the gap after the thought
        self._has_text |= bool(piece)
        return piece
