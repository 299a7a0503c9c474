"""How likely a model finds some tokens after others. It is the step loop that computes this."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

from engine.errors import InputError
from engine.outputs import Result
from engine.runtime.engine import Engine


class Passage(NamedTuple):
    """One token longer than the context at most, since its last token is only scored."""

    token_ids: Sequence[int]
    scored: int  # this many last tokens count, and never the first


class Score(NamedTuple):
    logprob: float  # of all the scored tokens together
    tokens: int
    is_greedy: bool  # each of them was the likeliest
    error: str | None = None


def scores(engine: Engine, passages: Iterable[Passage]) -> Iterator[Score]:
    """A score for each passage, in order. One that fails raises InputError."""
    for score in attempted_scores(engine, passages):
        if score.error:
            raise InputError(f"cannot score: {score.error}")
        yield score


def attempted_scores(engine: Engine, passages: Iterable[Passage]) -> Iterator[Score]:
    return map(_score, engine.results(starmap(engine.requests.scoring, passages)))


def perplexity_of(logprob: float, tokens: int) -> float:
    return math.exp(min(-logprob / tokens, 700))  # JSON has no infinity


def _score(result: Result) -> Score:
    entries = [entry for each in result.prompt_logprobs or () if each for entry in each.values()]
    total = math.fsum(entry.logprob for entry in entries)
    return Score(total, len(entries), all(entry.rank == 1 for entry in entries), result.error)
