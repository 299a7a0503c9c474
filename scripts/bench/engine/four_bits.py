"""The suites in which we and llama.cpp load the same 4-bit GGUF files."""

from functools import partial

from bench.engine import memory, speed, workloads
from bench.engine.contenders import FOUR_BITS
from bench.engine.job import Job
from bench.engine.plan import Plan
from bench.engine.report import Target, Verdict

PROMPT_TOKENS, LONG_PROMPT_TOKENS = 512, 4096
BATCH_SIZE, BATCH_PROMPT_TOKENS, BATCH_NEW_TOKENS = 16, 8, 16
OVERHEAD = 500 * memory.MB
# Neighbours in this order are compared, and so take their turns one after the other.
PAIRS = [f"{side}-{kind}" for kind in FOUR_BITS for side in ("ours", "llama.cpp")]


def one(plan: Plan) -> list[Verdict]:
    new_tokens = plan.new_tokens or speed.NEW_TOKENS
    job = partial(
        workloads.asking, plan.largest, workloads.QUESTIONS, rows=1, new_tokens=new_tokens
    )
    rounds = dict.fromkeys([*PAIRS, "ours-int4", "ours-int8"], 3)
    records = speed.run(plan, plan.largest, rounds, job, ["decoding_speed"])
    targets = [*_beside_llama(1.6), Target("ours-int4", 1.5, ["ours-int8"])]
    return speed.judge("one prompt", targets, records, "decoding_speed")


def prompt(plan: Plan) -> list[Verdict]:
    rounds, job = dict.fromkeys(PAIRS, 1), partial(_prompt_job, plan)
    records = speed.run(plan, plan.largest, rounds, job, ["prompt_speed"])
    work = f"a prompt of {PROMPT_TOKENS} tokens"
    return speed.judge(work, _beside_llama(1.5), records, "prompt_speed")


def batch(plan: Plan) -> list[Verdict]:
    records = speed.run(plan, plan.largest, dict.fromkeys(PAIRS, 1), partial(_batch_job, plan))
    return speed.judge(f"{plan.batch_size or BATCH_SIZE} prompts", _beside_llama(1.5), records)


def long(plan: Plan) -> list[Verdict]:
    rounds, job = dict.fromkeys(["ours-Q4_0", "llama.cpp-Q4_0"], 1), partial(_long_job, plan)
    records = speed.run(plan, plan.large, rounds, job, ["prompt_speed", "decoding_speed"])
    work = f"a prompt of {LONG_PROMPT_TOKENS:,} tokens"
    reading = speed.judge(work, _beside_llama(1.5), records, "prompt_speed")
    return reading + speed.judge(f"after {work}", _beside_llama(2), records, "decoding_speed")


def peak_memory(plan: Plan) -> list[Verdict]:
    """llama.cpp does only the first work, since the others would take it minutes."""
    rows = plan.batch_size or BATCH_SIZE
    works = [
        (f"a prompt of {PROMPT_TOKENS} tokens", plan.largest, _prompt_job(plan, 0), PAIRS),
        (f"{rows} prompts", plan.largest, _batch_job(plan, 0), ["ours-Q4_K_M"]),
        (
            f"a prompt of {LONG_PROMPT_TOKENS:,} tokens",
            plan.large,
            _long_job(plan, 0),
            ["ours-Q4_0"],
        ),
    ]
    return memory.measure(works, OVERHEAD, plan)


def _beside_llama(times: float) -> list[Target]:
    return [Target(f"ours-{kind}", times, [f"llama.cpp-{kind}"]) for kind in FOUR_BITS]


def _prompt_job(plan: Plan, index: int) -> Job:
    return workloads.reading(plan.largest, index, PROMPT_TOKENS, new_tokens=1)


def _batch_job(plan: Plan, index: int) -> Job:
    rows, new_tokens = plan.batch_size or BATCH_SIZE, plan.new_tokens or BATCH_NEW_TOKENS
    return workloads.batch(plan.largest, index, rows, new_tokens, BATCH_PROMPT_TOKENS)


def _long_job(plan: Plan, index: int) -> Job:
    new_tokens = plan.new_tokens or speed.NEW_TOKENS
    return workloads.reading(plan.large, index, LONG_PROMPT_TOKENS, new_tokens, cached=True)
