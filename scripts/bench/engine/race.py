"""Loads contenders, checks each against Transformers, and times them in turn."""

import gc
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bench.engine import contenders, with_transformers
from bench.engine.job import Answer, Generate, Job
from bench.engine.models import Model
from bench.engine.plan import Plan
from engine.errors import one_line

# Idle OpenMP threads spin for some milliseconds before they sleep.
PAUSE_SECONDS = 0.1
# How far below Transformers' best logit a greedy token may lie. A wrong model is off by several.
FLOAT32_GAP, ROUNDED_GAP = 0.01, 0.75


@dataclass(frozen=True)
class Lap:
    answer: Answer
    seconds: float
    first_token_seconds: float | None

    @property
    def speed(self) -> float:
        """Generated tokens a second, with the prompts' time included."""
        return sum(map(len, self.answer.token_ids)) / self.seconds

    @property
    def decoding_speed(self) -> float:
        """The same after the first token."""
        assert self.first_token_seconds is not None
        tokens = sum(len(each) - 1 for each in self.answer.token_ids)
        return tokens / (self.seconds - self.first_token_seconds)


@dataclass
class Record:
    laps: list[Lap] = field(default_factory=list)
    failure: str | None = None

    def median(self, figure: str) -> float:
        return float(statistics.median(getattr(lap, figure) for lap in self.laps))

    @contextmanager
    def failing(self, how: str) -> Iterator[None]:
        """One contender's fault goes into the table, and the others race on."""
        try:
            yield
        except Exception as error:
            self.laps, self.failure = [], f"{how}: {one_line(error)}"


def race(
    model: Model, rounds: Mapping[str, int], jobs: Sequence[Job], plan: Plan, first_token: bool
) -> dict[str, Record]:
    """Each contender runs as many jobs as it has rounds. The last job is for the check alone."""
    records = {name: Record() for name in rounds}
    return take_turns(load(model, records, jobs, plan), records, rounds, jobs, first_token)


def take_turns(
    loaded: Mapping[str, Generate],
    records: dict[str, Record],
    rounds: Mapping[str, int],
    jobs: Sequence[Job],
    first_token: bool,
) -> dict[str, Record]:
    for index, job in enumerate(jobs[:-1]):
        for name in reversed([*loaded]) if index % 2 else loaded:  # so that drift favours nobody
            if index < rounds[name] and not records[name].failure:
                with records[name].failing("failed"):
                    records[name].laps.append(lap := _lap(loaded[name], job, first_token))
                    print(f"round {index + 1}, {name}: {lap.seconds:.1f} s", file=sys.stderr)
    return records


def load(
    model: Model, records: Mapping[str, Record], jobs: Sequence[Job], plan: Plan
) -> dict[str, Generate]:
    """Those that pass their check. The others' records say why not."""
    gc.collect()  # the last suite's models
    # Of two lengths, so that padding and positions are checked too. This also warms them up.
    prompts = [prompt[: 64 - 3 * row] for row, prompt in enumerate(jobs[-1].prompts[:2])]
    trial = Job(prompts, min(8, jobs[-1].new_tokens), seed=0, greedy=True)
    loaded = {}
    for name, record in records.items():
        with record.failing("did not load"):
            loaded[name] = contenders.recipe(name, model, jobs, plan).load()
    # The float32 contender's own network, if it races, since a second might not fit.
    judge = getattr(loaded.get("transformers-float32"), "target", None)
    judge = judge or with_transformers.network(str(model.folder), "float32")
    for name, generate in loaded.items():
        with records[name].failing("failed its check"):
            _check(generate, trial, judge, contenders.rounds_off(name))
    return {name: each for name, each in loaded.items() if not records[name].failure}


@torch.inference_mode()
def _gap(judge: Any, prompt: list[int], tokens: list[int]) -> float:
    logits = judge(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
    return float((logits.amax(dim=1) - logits[range(len(tokens)), tokens]).max())


def _check(generate: Generate, trial: Job, judge: Any, rounds_off: bool) -> None:
    for prompt, tokens in zip(trial.prompts, generate(trial).token_ids, strict=True):
        gap = _gap(judge, prompt, tokens)
        if not gap <= (ROUNDED_GAP if rounds_off else FLOAT32_GAP):
            raise RuntimeError(f"a greedy token's logit is {gap:.2f} below Transformers' best")


def _lap(generate: Generate, job: Job, first_token: bool) -> Lap:
    first = timed(generate, replace(job, new_tokens=1))[1] if first_token else None
    return Lap(*timed(generate, job), first)


def timed(generate: Generate, job: Job) -> tuple[Answer, float]:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    answer = generate(job)
    seconds = time.perf_counter() - start
    if list(map(len, answer.token_ids)) != [job.new_tokens] * len(job.prompts):
        raise RuntimeError(f"it did not give each prompt {job.new_tokens} tokens")
    return answer, seconds
