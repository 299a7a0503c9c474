"""The end of a reply whose template closes it with no end token.

A fine-tune of a base model may name only the base's end token. The closing marker alone would not
do either, since some models write it within a reply. So the reply ends where another turn opens.
"""

from collections.abc import Collection, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

from engine.text.continuation import encode_continuation

_MOST_TOKENS = 3  # where no second marker shows that a turn opens


class TurnEnd(NamedTuple):
    tokens: list[int]  # such as <|im_end|> and <|im_start|>
    blanks: frozenset[int]  # that may lie between them

    def advance(self, matched: int, token_id: int) -> int:
        """How many of `tokens` the text ends in, if it ended in `matched` before this token."""
        if token_id == self.tokens[matched]:
            return matched + 1
        if token_id == self.tokens[0]:
            return 1
        return matched if token_id in self.blanks else 0


def closing_tokens(
    tokenizer: Any, after_reply: tuple[str, str], markers: set[int], end_token_ids: Sequence[int]
) -> list[int]:
    """What the template writes after a reply, up to the first token that shows it to be over."""
    last, between = after_reply
    tokens = encode_continuation(tokenizer, last or between)
    ends = [at for at, token in enumerate(tokens, 1) if token in markers or token in end_token_ids]
    return tokens[: min(ends, default=None)] or [*end_token_ids[:1]]


def find_turn_end(
    tokenizer: Any, after_reply: tuple[str, str], markers: set[int], end_token_ids: Collection[int]
) -> TurnEnd | None:
    last, between = (tokenizer.encode(x, add_special_tokens=False) for x in after_reply)
    if any(token in end_token_ids for token in (*last, *between)):
        return None
    blanks = frozenset(token for token in between if not tokenizer.decode([token]).strip())
    from_marker = dropwhile(lambda token: token not in markers, between)
    tokens = [token for token in from_marker if token not in blanks][:_MOST_TOKENS]
    if markers.issuperset(tokens[:2]):
        tokens = tokens[:2]
    return TurnEnd(tokens, blanks) if tokens else None
