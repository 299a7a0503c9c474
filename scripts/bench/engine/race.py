"""Loads contenders, checks each against Transformers, and times them in turn."""

import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bench.engine import contenders, llama_settings, with_transformers
from bench.engine.job import Answer, Generate, Job
from bench.engine.models import Model
from bench.engine.plan import Plan
from engine.errors import one_line

# Idle OpenMP threads spin for some milliseconds before they sleep.
PAUSE_SECONDS = 0.1
# How far below Transformers' best logit a greedy token may lie, by the contender's bits.
# A wrong model is off by 15 or more, and a right one in 4 bits by up to about 4.
GAPS = {32: 0.01, 8: 0.75, 4: 8}


@dataclass(frozen=True)
class Lap:
    answer: Answer
    seconds: float
    first_token_seconds: float | None
    prompt_tokens: int = 0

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

    @property
    def prompt_speed(self) -> float:
        """Prompt tokens a second, up to the first new one."""
        assert self.first_token_seconds is not None
        return self.prompt_tokens / self.first_token_seconds


@dataclass
class Record:
    laps: list[Lap] = field(default_factory=list)
    failure: str | None = None
    dropped: bool = False  # a setting that others of its contender have beaten

    def median(self, figure: str) -> float:
        return float(statistics.median(getattr(each, figure) for each in self.laps))

    @contextmanager
    def failing(self, how: str) -> Iterator[None]:
        """One contender's fault goes into the table, and the others race on."""
        try:
            yield
        except Exception as error:
            self.laps, self.failure = [], f"{how}: {one_line(error)}"


def contender(label: str) -> str:
    """A record's label is a contender's name, and after that of llama.cpp comes its setting."""
    return label.partition(", ")[0]


def ranking(records: Mapping[str, Record], names: Sequence[str], figure: str) -> list[str]:
    """The labels of these contenders that are still racing, the fastest first."""
    racing = [
        label
        for label, record in records.items()
        if contender(label) in names and record.laps and not record.dropped
    ]
    return sorted(racing, key=lambda label: -records[label].median(figure))


def race(
    model: Model, rounds: Mapping[str, int], jobs: Sequence[Job], plan: Plan, figures: Sequence[str]
) -> dict[str, Record]:
    """Each contender runs as many jobs as it has rounds. The last job is for the check alone."""
    records = {name: Record() for name in rounds}
    return take_turns(load(model, records, jobs, plan), records, rounds, jobs, figures)


def take_turns(
    loaded: Mapping[str, Generate],
    records: dict[str, Record],
    rounds: Mapping[str, int],
    jobs: Sequence[Job],
    figures: Sequence[str],
) -> dict[str, Record]:
    """For each of `figures`, a contender's two best settings get a second round, one the rest."""
    for index, job in enumerate(jobs[:-1]):
        for label in reversed([*loaded]) if index % 2 else loaded:  # so that drift favours nobody
            record = records[label]
            if index < rounds[contender(label)] and not (record.failure or record.dropped):
                with record.failing("failed"):
                    record.laps.append(done := lap(loaded[label], job))
                    print(f"round {index + 1}, {label}: {done.seconds:.1f} s", file=sys.stderr)
        for name in rounds:
            rankings = [ranking(records, [name], figure) for figure in figures]
            kept = {label for each in rankings for label in each[: 1 if index else 2]}
            for label in set(rankings[0]) - kept:
                records[label].dropped = True
    return records


def load(
    model: Model, records: dict[str, Record], jobs: Sequence[Job], plan: Plan
) -> dict[str, Generate]:
    """Those that pass their check; the others' records say why not.

    llama.cpp's record gives way to one for each of its settings.
    """
    gc.collect()  # the last suite's models
    # Of two lengths, so that padding and positions are checked too. This also warms them up.
    prompts = [prompt[: 64 - 3 * row] for row, prompt in enumerate(jobs[-1].prompts[:2])]
    trial = Job(prompts, min(8, jobs[-1].new_tokens), seed=0, greedy=True)
    loaded: dict[str, Generate] = {}
    for name, record in [*records.items()]:
        with record.failing("did not load"):
            loaded |= _load_settings(name, model, jobs, plan)
            del records[name]
    records |= {label: Record() for label in loaded}
    # The float32 contender's own network, if it races, since a second might not fit.
    judge = getattr(loaded.get("transformers-float32"), "target", None)
    judge = judge or with_transformers.network(str(model.folder), "float32")
    gap = functools.cache(functools.partial(_gap, judge))  # most give the same tokens
    for label, generate in loaded.items():
        with records[label].failing("failed its check"):
            _check(generate, trial, gap, GAPS[contenders.bits(contender(label))])
    return {label: each for label, each in loaded.items() if not records[label].failure}


def _load_settings(name: str, model: Model, jobs: Sequence[Job], plan: Plan) -> dict[str, Generate]:
    generate = contenders.recipe(name, model, jobs, plan).load()
    if not contenders.is_llama(name):
        return {name: generate}
    settings = llama_settings.candidates(jobs[0], plan.all_settings)
    return {f"{name}, {each}": generate.using(each) for each in settings}


@torch.inference_mode()
def _gap(judge: Any, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> float:
    logits = judge(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
    return float((logits.amax(dim=1) - logits[range(len(tokens)), list(tokens)]).max())


def _check(generate: Generate, trial: Job, gap: Callable[..., float], most: float) -> None:
    for prompt, tokens in zip(trial.prompts, generate(trial).token_ids, strict=True):
        if not (found := gap(tuple(prompt), tuple(tokens))) <= most:
            raise RuntimeError(f"a greedy token's logit is {found:.2f} below Transformers' best")


def lap(generate: Generate, job: Job) -> Lap:
    """One prompt's first token is timed in a call of its own."""
    if len(job.prompts) > 1:
        return Lap(*timed(generate, job), None)
    start = replace(job, new_tokens=1)
    if job.cached:  # a long prompt is not computed twice, and its noise stays out of the steps
        first, again = (timed(generate, start)[1] for _ in range(2))
        answer, seconds = timed(generate, job)
        return Lap(answer, first + seconds - again, first, len(job.prompts[0]))
    answer, seconds = timed(generate, job)  # before the other call shows a lookup the prompt
    first = timed(generate, start)[1] if job.new_tokens > 1 else seconds
    return Lap(answer, seconds, first, len(job.prompts[0]))


def timed(generate: Generate, job: Job) -> tuple[Answer, float]:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    answer = generate(job)
    seconds = time.perf_counter() - start
    lengths = list(map(len, answer.token_ids))
    if not job.json_schema and lengths != [job.new_tokens] * len(job.prompts):
        raise RuntimeError(f"it did not give each prompt {job.new_tokens} tokens")
    return answer, seconds
