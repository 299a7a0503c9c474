"""Where a column of ours meets one of the user's, ours takes a suffix."""

import itertools
from collections.abc import Container


def free_name(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)
