"""The suite that scores the same windows of a text with each 4-bit contender."""

import gc
import math
import statistics
from collections.abc import Mapping, Sequence

from bench.common import table
from bench.engine import contenders
from bench.engine.four_bits import PAIRS
from bench.engine.job import Job
from bench.engine.plan import Plan
from bench.engine.report import Verdict, judged, unmeasured
from engine.errors import one_line

WINDOW, WINDOWS = 512, 4
TOLERANCE = 0.005


def suite(plan: Plan) -> list[Verdict]:
    caption = (
        f"{plan.largest.name}: {len(plan.windows)} windows of {WINDOW} tokens. "
        "All but each window's first are scored."
    )
    table.begin(caption, "contender", "perplexity")
    losses, names = {}, plan.chosen([*PAIRS, "ours-int4"])
    for name in names:
        try:
            losses[name] = _losses(name, plan)
            table.line(name, f"{math.exp(statistics.fmean(losses[name])):.3f}")
        except Exception as error:
            table.line(name, f"failed: {one_line(error)}")
    pairs = [(f"ours-{kind}", f"llama.cpp-{kind}", TOLERANCE) for kind in contenders.FOUR_BITS]
    pairs.append(("ours-int4", "ours-Q4_0", 0))
    return [verdict(losses, *pair) for pair in pairs if pair[0] in names]


def verdict(
    losses: Mapping[str, Sequence[float]], name: str, rival: str, tolerance: float
) -> Verdict:
    """Within `tolerance` on either side, or if that is 0, no higher. Losses are a window's mean."""
    what = f"perplexity: {name} / {rival}"
    target = f"within {tolerance:.1%}" if tolerance else "no higher"
    if name not in losses or rival not in losses:
        return unmeasured(what, target)
    gaps = [ours - theirs for ours, theirs in zip(losses[name], losses[rival], strict=True)]
    change = math.expm1(statistics.fmean(gaps))
    error = statistics.stdev(gaps) / math.sqrt(len(gaps))
    is_met = abs(change) <= tolerance if tolerance else change <= 0
    return judged(what, f"{change:+.2%} (standard error {error:.2%})", target, is_met)


def _losses(name: str, plan: Plan) -> list[float]:
    gc.collect()  # the last contender's model
    room = Job(plan.windows[:1], new_tokens=0, seed=0)
    scorer = contenders.recipe(name, plan.largest, [room], plan).load()
    return [-statistics.fmean(scorer.logprobs(window)) for window in plan.windows]
