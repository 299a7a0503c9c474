"""One run: new engines take turns on jobs that none of them has met."""

import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from bench.drafts import lockstep
from bench.engine import race, with_engine, workloads
from bench.engine.job import Generate, Job
from bench.engine.models import Model
from bench.engine.race import Lap
from engine.errors import InputError

PLAIN = "none"
WARM_UP_TOKENS = 8
MOST_LOSS = 1  # in a greedy token's mean logprob; a wrong model loses ten times as much

Start = Callable[[], AbstractContextManager[Generate]]
Run = dict[str, list[Lap]]  # each contender's, in the order of the jobs


@contextmanager
def engine(model: Model, threads: int, options: Mapping[str, Any]) -> Iterator[Generate]:
    ours = with_engine.load(str(model.folder), threads, **options)
    with ours.llm:
        yield ours


def warm_up(model: Model) -> Job:
    """Text of no workload, and too short to spare an engine the cost of its first choices."""
    return Job([model.ask(workloads.QUESTIONS[0])], WARM_UP_TOKENS, seed=0, greedy=True)


def run(
    model: Model, starts: Mapping[str, Start], jobs: Sequence[Job], first_token: bool, turn: int
) -> Run:
    """Each `turn` starts to load at another, and each job reverses the order, to favour nobody."""
    laps: Run = {name: [] for name in starts}
    names = deque(starts)
    names.rotate(-turn)
    with ExitStack() as stack:
        loaded = {name: stack.enter_context(starts[name]()) for name in names}
        _check(loaded, warm_up(model))
        for index, job in enumerate(jobs, turn):
            ordered = {name: loaded[name] for name in (reversed(laps) if index % 2 else laps)}
            for name, each in _laps(ordered, job, first_token).items():
                laps[name].append(each)
            times = ", ".join(f"{name} {each[-1].seconds:.2f} s" for name, each in laps.items())
            print(f"run {turn + 1}, job {index - turn + 1}: {times}", file=sys.stderr)
    return laps


def lap(generate: Generate, job: Job, first_token: bool = False) -> Lap:
    return race.lap(generate, job) if first_token else Lap(*race.timed(generate, job), None)


def _laps(loaded: Mapping[str, Any], job: Job, first_token: bool) -> dict[str, Lap]:
    if len(job.prompts) > 1:
        return lockstep.laps(loaded, job)
    return {name: lap(generate, job, first_token) for name, generate in loaded.items()}


def _check(loaded: Mapping[str, Any], job: Job) -> None:
    """llama.cpp rounds otherwise, so greedy tokens need only be as likely as the plain engine's."""
    scores = {}
    for name, generate in loaded.items():
        tokens = job.prompts[0] + generate(job).token_ids[0]
        scores[name] = statistics.mean(loaded[PLAIN].logprobs(tokens)[-job.new_tokens :])
    for name, score in scores.items():
        if not score >= scores[PLAIN] - MOST_LOSS:
            raise InputError(f"{name} failed its check: the model finds its greedy text unlikely")
