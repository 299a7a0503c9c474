"""Exact verification: every emitted token is the target's own draw, so no draft can bias it."""

from collections.abc import Iterator

from engine.sampling.gate import Draws, Row
from engine.sequence import Sequence


def row_after(sequence: Sequence, drafted: list[int]) -> Row:
    """The row for the token after these. Draft and target share it, and so share their noise."""
    return Row(sequence.params, sequence.prompt_ids, sequence.output_ids + drafted)


def rows_to_verify(sequence: Sequence, draft: list[int]) -> list[Row]:
    """A row for each drafted token, and one after them. Each sees the drafted tokens before it."""
    return [row_after(sequence, draft[:count]) for count in range(len(draft) + 1)]


def verified_tokens(draws: Draws, first_row: int, draft: list[int]) -> Iterator[int]:
    """The target's draws, up to and including the first that differs from the draft.

    Later rows follow a token that was never emitted, so they are not read.
    """
    for offset, drafted in enumerate([*draft, None]):
        token = draws.token(first_row + offset)
        yield token
        if token != drafted:
            return
