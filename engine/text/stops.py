"""What ends a text as it grows: stop strings, and loops."""

from array import array
from collections.abc import Sequence

LOOP_TOKENS, LOOP_REPEATS = 256, 4  # a loop has at least this many of each
_LONGEST_PATTERN = 1024
_LOOK_EVERY = 16  # tokens


def find_stop(text: str, stops: Sequence[str], after: int) -> tuple[int, str] | None:
    """Where a match that ends past index `after` starts, and its string.

    The match that ends first wins, then the longest.
    """
    starts = ((text.find(stop, max(0, after - len(stop) + 1)), stop) for stop in stops)
    matches = [(start, stop) for start, stop in starts if start >= 0]
    return min(matches, key=lambda match: (match[0] + len(match[1]), match[0]), default=None)


def safe_length(text: str, stops: Sequence[str]) -> int:
    """How much of the text no stop string can still cut off."""
    longest = max(map(len, stops), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        tail = text[start:]
        if any(stop != tail and stop.startswith(tail) for stop in stops):
            return start
    return len(text)


def is_loop(token_ids: list[int], start: int) -> bool:
    """Whether the tokens from `start` on end in one pattern repeated. Only some lengths count."""
    length = len(token_ids) - start
    if length <= LOOP_TOKENS or length % _LOOK_EVERY:
        return False
    tail = array("i", token_ids[-min(length, LOOP_REPEATS * _LONGEST_PATTERN) :])
    text, least = tail.tobytes(), LOOP_TOKENS * tail.itemsize
    if (earlier := text.rfind(text[-least:], 0, -1)) < 0:
        return False
    pattern = text[earlier + least :]
    return text.endswith(pattern * LOOP_REPEATS)
