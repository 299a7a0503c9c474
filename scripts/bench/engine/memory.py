"""The suite that measures peak resident memory, loading included."""

from collections.abc import Sequence

from bench.common import table
from bench.engine import contenders, fresh, speed, workloads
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
    works = [
        ("one prompt", plan.large, one, alone),
        (f"{rows} prompts", plan.small, many, ["ours"]),
    ]
    return measure(works, OVERHEAD, plan)


def measure(
    works: Sequence[tuple[str, Model, Job, list[str]]], overhead: int, plan: Plan
) -> list[Verdict]:
    """Each work names its contenders. Ours may take `overhead` beyond their weights and cache."""
    cases = [(work, model, job, x) for work, model, job, names in works for x in plan.chosen(names)]
    caption = (
        "Peak resident MB of a fresh process that loads the model and does one round. "
        "The weights include the draft's: for `self`, a byte each."
    )
    table.begin(caption, "work", "contender", "peak", "weights as stored", "cache in use")
    verdicts = []
    for work, model, job, name in cases:
        what = f"peak memory, {work}: {name}"
        try:
            peak = peak_bytes(contenders.recipe(name, model, [job], plan), job)
        except Exception as error:
            table.line(f"{model.name}, {work}", name, f"failed: {one_line(error)}", "", "")
            verdicts += [unmeasured(what, "")] * (name in contenders.OURS)
            continue
        parts = allowance(name, model, job, plan) if name in contenders.OURS else None
        cells: list[str | float] = [part / MB for part in parts] if parts else ["", ""]
        table.line(f"{model.name}, {work}", name, peak / MB, *cells)
        if parts:
            verdicts.append(verdict(what, peak, sum(parts) + overhead))
    return verdicts


def allowance(name: str, model: Model, job: Job, plan: Plan) -> tuple[int, int]:
    """Bytes of weights and of cache. The copy that `self` drafts with takes a byte a weight."""
    weights, per_token = model.stored_bytes, model.cache_bytes_per_token
    if (kind := name.partition("-")[2]) in contenders.FOUR_BITS:  # whose cache has 16 bits
        weights, per_token = contenders.gguf_file(model, kind).stat().st_size, per_token // 2
    if name == "ours-draft":
        weights += plan.small.stored_bytes
        per_token += plan.small.cache_bytes_per_token
    if name == "ours-self":
        weights += model.weight_count
    return weights, per_token * sum(len(prompt) + job.new_tokens for prompt in job.prompts)


def peak_bytes(recipe: contenders.Recipe, job: Job) -> float:
    return fresh.measure(recipe, job).peak_bytes


def verdict(what: str, peak: float, limit: int) -> Verdict:
    return judged(what, f"{peak / MB:,.0f} MB", f"at most {limit / MB:,.0f} MB", peak <= limit)
