"""Our engine on several threads against itself on one, beside other programs."""

import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from bench.common import table
from bench.engine import contenders, workloads
from bench.engine.plan import Plan
from bench.engine.race import Lap, timed
from bench.engine.report import Verdict, judged
from bench.engine.speed import NEW_TOKENS

STEADY = "while True: pass"
BURSTY = """
import random, time
while True:
    end = time.perf_counter() + random.uniform(0, 0.004)
    while time.perf_counter() < end: pass
    time.sleep(random.uniform(0, 0.002))
"""
LOADS = {
    "nothing": [],
    "1 steady": [STEADY],
    "2 steady": [STEADY] * 2,
    "3 steady": [STEADY] * 3,
    "1 steady, 2 in bursts": [STEADY, BURSTY, BURSTY],
    "3 in bursts": [BURSTY] * 3,
}
THREADS, ROUNDS, LEAST = (2, 8), 5, 0.8


def suite(plan: Plan) -> list[Verdict]:
    new_tokens, rounds = plan.new_tokens or NEW_TOKENS, range(plan.rounds or ROUNDS)
    jobs = [
        workloads.asking(plan.small, workloads.QUESTIONS, each, 1, new_tokens) for each in rounds
    ]
    generate = contenders.recipe("ours", plan.small, jobs, plan).load()
    generate(jobs[0])

    def laps(index: int) -> dict[int, Lap]:
        found = {}
        for threads in sorted((1, *THREADS), reverse=index % 2 == 1):
            torch.set_num_threads(threads)
            found[threads] = Lap(*timed(generate, jobs[index]), None)
        return found

    caption = f"{plan.small.name}: one prompt, and {new_tokens} new tokens."
    table.begin(caption, "beside", "one thread, tokens a second", *(f"{n} / one" for n in THREADS))
    least, is_same = float("inf"), True
    for name, programs in LOADS.items():
        with _running(programs):
            found = [laps(index) for index in rounds]
        ratios = [statistics.median(x[n].speed / x[1].speed for x in found) for n in THREADS]
        table.line(name, statistics.median(each[1].speed for each in found), *ratios)
        least = min(least, *ratios)
        is_same &= all(
            x[n].answer.token_ids == x[1].answer.token_ids for x in found for n in THREADS
        )
    torch.set_num_threads(plan.threads)
    return [
        judged(
            "a busy machine: the least of these",
            f"{least:.2f}",
            f"at least {LEAST}",
            least >= LEAST,
        ),
        judged(
            "a busy machine: the text",
            "the same" if is_same else "changed",
            "as on one thread",
            is_same,
        ),
    ]


@contextmanager
def _running(programs: Sequence[str]) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-S", "-c", each]) for each in programs]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
