"""The suite that times a fresh process up to its first token, with its files in the page cache."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from bench.common import table
from bench.engine import contenders, fresh, memory, workloads
from bench.engine.four_bits import PAIRS
from bench.engine.job import Job
from bench.engine.plan import Plan
from bench.engine.report import Verdict, judged, unmeasured
from engine.errors import one_line

ROUNDS, LOADING_SECONDS = 3, 2


def suite(plan: Plan) -> list[Verdict]:
    """Start-up is all that comes before the small checkpoint is loaded, imports included."""
    job = workloads.asking(plan.largest, workloads.QUESTIONS, 0, rows=1, new_tokens=1)
    start_up = f"start-up: ours, {plan.small.name}"
    recipes, failures = {start_up: contenders.recipe("ours", plan.small, [job], plan)}, {}
    for name in plan.chosen(PAIRS):
        try:
            recipes |= _ways_to_load(name, job, plan)
        except Exception as error:
            failures[name] = one_line(error)
    lives: dict[str, list[fresh.Life]] = {label: [] for label in recipes}
    for _ in range(plan.rounds or ROUNDS):
        for label in [each for each in recipes if each not in failures]:
            try:
                lives[label].append(fresh.measure(recipes[label], job))
            except RuntimeError as error:
                failures[label] = one_line(error)
                del lives[label]

    caption = (
        f"{plan.largest.name}: seconds since a fresh process was launched, "
        f"for a prompt of {len(job.prompts[0])} tokens."
    )
    table.begin(caption, "contender", "imported", "loaded", "first token", "peak MB")
    for label, found in lives.items():
        *seconds, peak = map(statistics.median, zip(*found, strict=True))
        table.line(label, *seconds, peak / memory.MB)
    for label, failure in failures.items():
        table.line(label, f"failed: {failure}", "", "", "")
    ours = [name for name in plan.chosen(PAIRS) if name in contenders.OURS]
    return [_verdict(name, lives.get(name, []), lives.get(start_up, [])) for name in ours]


def _ways_to_load(name: str, job: Job, plan: Plan) -> dict[str, contenders.Recipe]:
    recipe = contenders.recipe(name, plan.largest, [job], plan)
    if not contenders.is_llama(name):
        return {name: recipe}
    return {
        f"{name}, mmap {word}": replace(recipe, arguments={**recipe.arguments, "mmap": mmap})
        for word, mmap in (("on", True), ("off", False))
    }


def _verdict(name: str, lives: Sequence[fresh.Life], start_ups: Sequence[fresh.Life]) -> Verdict:
    what, target = f"loading, beyond start-up: {name}", f"at most {LOADING_SECONDS} s"
    if not (lives and start_ups):
        return unmeasured(what, target)
    more = statistics.median(x.loaded - y.loaded for x, y in zip(lives, start_ups, strict=True))
    return judged(what, f"{more:.2f} s", target, more <= LOADING_SECONDS)
