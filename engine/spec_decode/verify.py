"""Exact verification: every emitted token is the target's own draw, so no draft can bias it."""

from collections.abc import Iterator, Sequence

from engine.sampling.gate import Draws, Row


def rows_to_verify(row: Row, draft: Sequence[int]) -> list[Row]:
    """A row for each drafted token, and one after them. Each sees the drafted tokens before it."""
    return [
        row._replace(output_ids=[*row.output_ids, *draft[:count]])
        for count in range(len(draft) + 1)
    ]


def verified_tokens(draws: Draws, first_row: int, draft: Sequence[int]) -> Iterator[int]:
    """The target's draws, up to and including the first that differs from the draft.

    Later rows follow a token that was never emitted, so they are not read.
    """
    for offset, drafted in enumerate([*draft, None]):
        token = draws.token(first_row + offset)
        yield token
        if token != drafted:
            return
