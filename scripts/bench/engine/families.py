"""The suite of today's models: windows, recurrent state and experts, with random weights."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

from bench.common import table
from bench.engine import contenders, memory, race, shapes, speed, workloads
from bench.engine.job import Job
from bench.engine.models import Model
from bench.engine.plan import Plan
from bench.engine.report import Target, Verdict, judged, print_race
from bench.engine.shapes import HYBRID, LLAMA
from engine import LLM, SamplingParams

LONG_PROMPT, DRAFTED, STEPS = 512, 4, 12
OVERHEAD = 600 * memory.MB


def suite(plan: Plan) -> list[Verdict]:
    models = {name: shapes.random_model(name, plan.store) for name in shapes.SHAPES}
    verdicts = _beside_our_llama(models, plan)
    del models[LLAMA]
    for model in models.values():
        verdicts += _beside_transformers(model, plan)
    return verdicts + _peak_memory(models, plan)


def _job(model: Model, seed: int, rows: int, length: int, new_tokens: int) -> Job:
    rng, ids = random.Random(seed), range(3, model.config.vocab_size)
    return Job([rng.choices(ids, k=length) for _ in range(rows)], new_tokens, seed)


def _workloads(model: Model, plan: Plan) -> dict[str, Callable[[int], Job]]:
    rows, new = plan.batch_size or speed.BATCH_SIZE, plan.new_tokens or speed.NEW_TOKENS
    return {
        "one prompt, decoding alone": lambda seed: _job(model, seed, 1, 16, new),
        f"a prompt of {LONG_PROMPT} tokens": lambda seed: _job(model, seed, 1, LONG_PROMPT, 1),
        f"{rows} prompts": lambda seed: _job(model, seed, rows, workloads.BATCH_PROMPT_TOKENS, new),
    }


def _beside_our_llama(models: Mapping[str, Model], plan: Plan) -> list[Verdict]:
    options = {"device": "cpu", "prefix_cache": False, "draft": "none"} | plan.options
    timers = {
        name: _step_timer(LLM(model.folder, **options), 0) for name, model in models.items()
    } | {
        f"{name}, checking": _step_timer(
            LLM(models[name].folder, **options | {"draft": "ngram", "draft_tokens": DRAFTED}),
            DRAFTED,
        )
        for name in (LLAMA, HYBRID)
    }
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(plan.rounds or 7)]
    sizes = {name: shapes.bytes_a_step(model) for name, model in models.items()}
    caption = f"One sequence's steps. One that checks has {DRAFTED} drafted tokens, all accepted."
    table.begin(caption, "step", "ms", "MB of weights read", "GB a second")
    for name in timers:
        seconds, size = statistics.median(x[name] for x in rounds), sizes[name.split(",")[0]]
        table.line(name, 1e3 * seconds, size / memory.MB, size / seconds / 1e9)

    def verdict(what: str, ratios: list[float], least: float = 0, most: float = 0) -> Verdict:
        ratio, target = (
            statistics.median(ratios),
            f"at most {most}" if most else f"at least {least}",
        )
        measured = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        return judged(what, measured, target, least <= ratio <= (most or ratio))

    verdicts = []
    for name in [*models][1:]:
        ratios = [sizes[name] / x[name] / (sizes[LLAMA] / x[LLAMA]) for x in rounds]
        verdicts.append(verdict(f"{name}: bytes a second / our {LLAMA}'s", ratios, least=0.8))
    ratios = [x[f"{HYBRID}, checking"] / x[f"{LLAMA}, checking"] for x in rounds]
    return [*verdicts, verdict(f"{HYBRID}: checking a draft / our {LLAMA}", ratios, most=1.2)]


def _step_timer(llm: LLM, drafted: int) -> Callable[[], float]:
    """With one token allowed, every draft is accepted, so recurrent state replays all of it."""

    def seconds_for(steps: int) -> float:
        tokens = steps * (drafted + 1)
        allowed = [5] if drafted else None
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, allowed_token_ids=allowed)
        start = time.perf_counter()
        (output,) = llm.generate([[5, 5]], params)[0].outputs
        assert (len(output.token_ids), output.accepted_tokens) == (tokens, steps * drafted)
        return time.perf_counter() - start

    seconds_for(1)
    return lambda: (seconds_for(STEPS + 1) - seconds_for(1)) / STEPS


def _beside_transformers(model: Model, plan: Plan) -> list[Verdict]:
    (one, _), (prefill, _), _ = works = [*_workloads(model, plan).items()]
    loading = {name: race.Record() for name in plan.chosen(["ours", speed.FLOAT32, speed.BFLOAT16])}
    loaded, verdicts = race.load(model, loading, [works[1][1](0)], plan), []
    for work, job in works:
        most = plan.rounds or {one: 3, prefill: 5}.get(work, 1)
        rounds = dict.fromkeys(loading, most)
        records = {name: race.Record(failure=each.failure) for name, each in loading.items()}
        figure = "decoding_speed" if work == one else "speed"
        race.take_turns(loaded, records, rounds, [*map(job, range(most + 1))], [figure])
        print()
        print_race(
            f"{model.name}: {work}.", records, ["prompt_speed" if work == prefill else figure]
        )
        peers = [name for name in records if name != "ours" and records[name].laps]
        target = Target("ours", 3 if work == one else 2, peers or [speed.FLOAT32])
        verdicts.append(target.verdict(f"{model.name}, {work}", records, figure))
        if work == prefill and len(peers) == 2:
            # With no bfloat16 instructions, that would take many minutes to lose again.
            slow, fast = sorted(peers, key=lambda name: records[name].median("speed"))
            if 2 * records[slow].median("speed") < records[fast].median("speed"):
                del loading[slow], loaded[slow]
    return verdicts


def _peak_memory(models: Mapping[str, Model], plan: Plan) -> list[Verdict]:
    caption = "\nPeak resident MB of a fresh process that loads the model and does one round."
    table.begin(caption, "work", "peak", "weights as stored", "state in use")
    verdicts = []
    for name, model in models.items():
        for work, job_of in [*_workloads(model, plan).items()][1:]:
            parts = model.stored_bytes, shapes.state_bytes(model, job := job_of(0))
            peak = memory.peak_bytes(contenders.recipe("ours", model, [job], plan), job)
            table.line(f"{name}, {work}", *(each / memory.MB for each in (peak, *parts)))
            verdicts.append(
                memory.verdict(f"peak memory, {name}, {work}", peak, sum(parts) + OVERHEAD)
            )
    return verdicts
