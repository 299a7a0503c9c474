"""Stop strings, sought in text that arrives piece by piece."""

from collections.abc import Sequence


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
