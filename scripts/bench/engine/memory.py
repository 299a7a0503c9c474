"""The suite that measures peak resident memory, loading included."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from bench.common import table
from bench.engine import contenders, speed, workloads
from bench.engine.job import Job
from bench.engine.models import Model
from bench.engine.plan import Plan
from bench.engine.report import Verdict, judged, unmeasured
from engine.errors import one_line

MB = 10**6
OVERHEAD = 700 * MB


def suite(plan: Plan) -> list[Verdict]:
    new_tokens, rows = plan.new_tokens or speed.NEW_TOKENS, plan.batch_size or speed.BATCH_SIZE
    one = workloads.asking(plan.large, workloads.QUESTIONS, 0, 1, new_tokens)
    many = workloads.batch(plan.small, 0, rows, new_tokens)
    alone = ["ours", "ours-int8", "ours-draft", "ours-self", speed.FLOAT32, speed.BF16]
    cases = [("one prompt", plan.large, one, name) for name in plan.chosen(alone)]
    cases += [(f"{rows} prompts", plan.small, many, name) for name in plan.chosen(["ours"])]
    caption = (
        "Peak resident MB of a fresh process that loads the model and does one round. "
        "The weights include the draft's: for `self`, a byte each."
    )
    table.begin(caption, "work", "contender", "peak", "weights as stored", "cache in use")
    verdicts = []
    for work, model, job, name in cases:
        parts = allowance(name, model, job, plan) if name in contenders.OURS else None
        cells: list[str | float] = [part / MB for part in parts] if parts else ["", ""]
        try:
            peak = peak_bytes(contenders.recipe(name, model, [job], plan), job)
            table.line(f"{model.name}, {work}", name, peak / MB, *cells)
        except Exception as error:
            peak = None
            table.line(f"{model.name}, {work}", name, f"failed: {one_line(error)}", *cells)
        if parts:
            verdicts.append(verdict(f"peak memory, {work}: {name}", peak, sum(parts) + OVERHEAD))
    return verdicts


def allowance(name: str, model: Model, job: Job, plan: Plan) -> tuple[int, int]:
    """Bytes of weights and of cache. The copy that `self` drafts with takes a byte a weight."""
    weights, per_token = model.stored_bytes, model.cache_bytes_per_token
    if name == "ours-draft":
        weights += plan.small.stored_bytes
        per_token += plan.small.cache_bytes_per_token
    if name == "ours-self":
        weights += model.weight_count
    return weights, per_token * sum(len(prompt) + job.new_tokens for prompt in job.prompts)


def peak_bytes(recipe: contenders.Recipe, job: Job) -> int:
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    child = subprocess.run(
        [sys.executable, "-m", "bench.engine.peak"],
        input=pickle.dumps((recipe, job)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else f"exit status {child.returncode}")
    return int(child.stdout.split()[-1])


def verdict(what: str, peak: int | None, limit: int) -> Verdict:
    target = f"at most {limit / MB:,.0f} MB"
    if peak is None:
        return unmeasured(what, target)
    return judged(what, f"{peak / MB:,.0f} MB", target, peak <= limit)
