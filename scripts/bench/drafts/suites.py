"""Each suite's contenders, jobs and targets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench.drafts import contest, extraction, llama_trial, renaming
from bench.drafts.contest import PLAIN, Start
from bench.drafts.figures import LLAMA, Target
from bench.drafts.llama_server import Server
from bench.engine import workloads
from bench.engine.contenders import gguf_file
from bench.engine.job import Job
from bench.engine.models import Model
from engine.errors import InputError
from engine.options.engine import EngineOptions

DEFAULT, USELESS, DRAFT, SELF = "default", "useless draft", "draft", "self"
NEW_TOKENS, BATCH_SIZE, NO_LOSS = 64, 32, 0.97


@dataclass(frozen=True)
class Plan:
    """What the command line chose. None leaves a size to each suite."""

    model: Model
    small: Model  # the draft, and the shape of the useless one
    questions: dict[str, str]  # to their categories
    threads: int
    options: dict[str, Any]  # for all of our contenders but the plain one
    llama_server: Path | None
    runs: int | None
    rows: int | None
    new_tokens: int | None

    def starts(self, drafts: Mapping[str, str | None], cached: bool = False) -> dict[str, Start]:
        """The first two stand on either side of the plain engine, so each runs next to it."""
        options = [(name, {"draft": draft} | self.options) for name, draft in drafts.items()]
        options.insert(1, (PLAIN, {"draft": "none"}))
        return {
            name: partial(contest.engine, self.model, self.threads, {"prefix_cache": cached} | each)
            for name, each in options
        }


@dataclass(frozen=True)
class Work:
    name: str
    starts: dict[str, Start]
    runs: list[list[Job]]
    targets: list[Target]
    categories: list[str] = field(default_factory=list)  # of every job, if it has one prompt
    first_token: bool = False  # is timed too


def default(plan: Plan, sequences: int) -> Work:
    starts = plan.starts({DEFAULT: EngineOptions().draft, USELESS: str(plan.small.scrambled())})
    runs, categories = _asking(plan, sequences, plan.runs or 5, plan.rows or max(16, 2 * sequences))
    targets = [Target(DEFAULT, NO_LOSS), Target(USELESS, NO_LOSS)]
    return Work(_at_once(sequences), starts, runs, targets, categories)


def extracting(plan: Plan) -> Work:
    """With the prefix cache, as in a user's job, whose rows all start with the instruction."""
    starts, count = plan.starts({DEFAULT: EngineOptions().draft}, cached=True), plan.rows or 50
    runs = [extraction.rows(plan.model, count, seed) for seed in range(plan.runs or 1)]
    return Work("extraction, greedy", starts, runs, [Target(DEFAULT, 1.6)])


def editing(plan: Plan) -> Work:
    runs = [[renaming.copying(plan.model, plan.new_tokens)]] * (plan.runs or 5)
    starts = plan.starts({DEFAULT: EngineOptions().draft})
    return Work("a variable renamed, greedy", starts, runs, [Target(DEFAULT, 3)])


def models(plan: Plan, sequences: int) -> Work:
    starts = plan.starts({SELF: "self", DRAFT: str(plan.small.folder)})
    runs, categories = _asking(plan, sequences, plan.runs or 1, plan.rows or max(32, sequences))
    if sequences > 1:
        return Work(_at_once(sequences), starts, runs, [])
    targets = [Target(DRAFT, 2), Target(SELF, 1.6)]
    if plan.llama_server:
        files = gguf_file(plan.model, "BF16"), gguf_file(plan.small, "Q8_0")
        server = Server(plan.llama_server, *files, plan.threads)
        setting = llama_trial.best(server, contest.warm_up(plan.model), runs[0])
        starts[LLAMA] = partial(server.running, setting)
        targets.append(Target(DRAFT, 1.5, LLAMA))
    return Work(_at_once(1), starts, runs, targets, categories, first_token=True)


def _at_once(sequences: int) -> str:
    return "one at a time" if sequences == 1 else f"{sequences} at once"


def _asking(plan: Plan, sequences: int, runs: int, rows: int) -> tuple[list[list[Job]], list[str]]:
    """Each run goes on where the last one ended, and has no question twice."""
    questions = _interleaved(plan.questions)
    if len(questions) < sequences:
        raise InputError(
            f"{sequences} at once need as many prompts, and there are {len(questions)}"
        )
    count = max(1, min(rows, len(questions)) // sequences)
    job = partial(workloads.asking, plan.model, questions, rows=sequences)
    jobs = [job(at, new_tokens=plan.new_tokens or NEW_TOKENS) for at in range(runs * count)]
    categories = [plan.questions[questions[at % len(questions)]] for at in range(len(jobs))]
    by_run = [jobs[at : at + count] for at in range(0, len(jobs), count)]
    return by_run, categories if sequences == 1 and any(categories) else []


def _interleaved(questions: Mapping[str, str]) -> Sequence[str]:
    """One of each category, then a second of each, so that a short run covers them all."""
    seen: Counter[str] = Counter()
    places = {}
    for question, category in questions.items():
        seen[category] += 1
        places[question] = seen[category], category
    return sorted(questions, key=places.__getitem__)
