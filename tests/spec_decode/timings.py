"""Real steps' times, with all their noise. To record more, name a file in step_times:

python -m tests.spec_decode.timings quiet
"""

import itertools
import sys
import time
from pathlib import Path

import numpy as np

from engine import SamplingParams
from tests import tiny

FOLDER = Path(__file__).with_name("step_times")
DEPTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23)
ROUNDS = 100


def read(name):
    """Rows of milliseconds: a step that verifies each of DEPTHS, and then a draft's pass."""
    return np.loadtxt(FOLDER / f"{name}.csv", delimiter=",")


def record(name):
    target, draft = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
    llm = tiny.load(target, draft=draft, draft_tokens=max(DEPTHS))
    loop, depths = llm._engine.loop, itertools.cycle(DEPTHS)
    ends, rows = [time.perf_counter()], [[]]

    def target_ran(batch):
        ends.append(time.perf_counter())
        if len(batch.token_ids) == DEPTHS[len(rows[-1])] + 1:  # not near a text's start or end
            rows[-1].append(ends[-1] - ends[-2])
        if len(rows[-1]) == len(DEPTHS):
            rows[-1].append(ends[-2] - ends[-3])
            rows.append([])
        loop.draft_tokens = next(depths)

    tiny.after_each_pass(llm, target_ran)
    tiny.after_each_pass(llm, lambda _: ends.append(time.perf_counter()), "draft")
    while len(rows) <= ROUNDS:
        params = SamplingParams(seed=len(rows), max_tokens=300, ignore_eos=True)
        llm.generate(["Write a long story about a lighthouse. " * 4], params)
    np.savetxt(FOLDER / f"{name}.csv", 1000 * np.array(rows[:ROUNDS]), "%.1f", ",")


if __name__ == "__main__":
    record(sys.argv[1])
