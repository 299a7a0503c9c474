"""The tokens that a sequence may draw, by its grammar, its thought and its bad words.

A set of tokens is an int with a bit for each id.
"""

from collections import deque
from collections.abc import Collection, Sequence

from engine.structured.bad_words import BadWords
from engine.structured.constraint import Constraint, as_bits
from engine.text.reasoning import ReasoningDetokenizer
from engine.text.reasoning_parser import Phase, State

ANY = -1  # every bit is set


class TokenMasks:
    def __init__(
        self,
        constraint: Constraint | None,
        reasoning: ReasoningDetokenizer | None,
        bad_words: BadWords,
        stop_ids: Collection[int],
    ) -> None:
        self.constraint, self._reasoning, self._bad_words = constraint, reasoning, bad_words
        # A text that owes an answer may not end before it.
        self._before_answer = (
            ~as_bits(stop_ids) if reasoning and reasoning.rules.needs_answer else ANY
        )
        self._recent = deque[int](maxlen=bad_words.longest_start)

    def along(self, draft: Sequence[int]) -> list[int]:
        """What may follow the output, and then each drafted token in turn.

        They stop short at a token that is illegal. No row after it is needed.
        """
        masks = (
            self._of_reply(self._reasoning, draft) if self._reasoning else self._of_answer(draft)
        )
        if self._bad_words.longest_start:
            for count in range(len(masks)):
                masks[count] &= ~self._bad_words.banned_after([*self._recent, *draft[:count]])
                if count < len(draft) and not masks[count] >> draft[count] & 1:
                    return masks[: count + 1]
        return masks

    def advance(self, token_id: int, is_answer: bool) -> None:
        self._recent.append(token_id)
        if self.constraint and is_answer:
            self.constraint.advance(token_id)

    def _of_answer(self, draft: Sequence[int]) -> list[int]:
        return self.constraint.masks(draft) if self.constraint else [ANY] * (len(draft) + 1)

    def _of_reply(self, reasoning: ReasoningDetokenizer, draft: Sequence[int]) -> list[int]:
        rules, state, masks = reasoning.rules, reasoning.state, list[int]()
        for count in range(len(draft) + 1):
            if state.phase is Phase.ANSWERING and rules.needs_answer:
                return masks + self._of_answer(draft[count:])
            masks.append(self._mask(reasoning, state))
            if count == len(draft) or not masks[-1] >> draft[count] & 1:
                break
            state = rules.step(state, draft[count])
            if state.phase is Phase.ANSWERING and rules.needs_answer and not state.has_header:
                return masks + self._of_answer(draft[count:])[1:]  # that token was its first
        return masks

    def _mask(self, reasoning: ReasoningDetokenizer, state: State) -> int:
        rules, parser = reasoning.rules, reasoning.rules.parser
        if state.phase is Phase.THINKING and rules.is_spent(state):
            return 1 << parser.closing_token(state)
        if state.phase is Phase.ANSWERING or not (rules.needs_answer or rules.is_spent(state)):
            return ANY
        if state.phase is Phase.THINKING:
            return self._before_answer
        first = self.constraint.masks()[0] if self.constraint else self._before_answer
        return as_bits(parser.marker_tokens(state)) | (first if parser.may_answer(state) else 0)
