"""The suites that time generation. Each prints its table, and returns its verdicts."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile

from bench.engine import workloads
from bench.engine.contenders import DRAFTING, LLAMA, TRANSFORMERS
from bench.engine.job import Job
from bench.engine.models import Model
from bench.engine.plan import Plan
from bench.engine.race import Record, race
from bench.engine.report import Target, Verdict, print_race, same_text
from engine.errors import InputError

FLOAT32, BFLOAT16 = TRANSFORMERS[:2]
F32, BF16, Q8_0 = LLAMA
NEW_TOKENS, BATCH_SIZE = 64, 32


def one(plan: Plan) -> list[Verdict]:
    # Neighbours in this order are compared, and so run within seconds of each other.
    quick = ["ours-useless", "ours", BF16, "ours-draft", "ours-self"]
    rounds = dict.fromkeys(quick, 7) | dict.fromkeys(["ours-int8", Q8_0, F32, FLOAT32], 3)
    rounds |= dict.fromkeys(TRANSFORMERS[1:], 1)
    job = partial(workloads.asking, plan.large, workloads.QUESTIONS, rows=1)
    records = run(plan, plan.large, rounds, partial(job, new_tokens=_new(plan)), ["decoding_speed"])
    llama = F32 if plan.stand_ins else BF16
    targets = [Target("ours", 0.9, [llama]), _beside_transformers(plan)]
    for name in ("ours-draft", "ours-self"):
        targets += [Target(name, 1.35, ["ours"]), Target(name, 1.25, [llama])]
    targets.append(Target("ours-useless", 0.95, ["ours"]))
    return judge("one prompt", targets, records, "decoding_speed")


def batch(plan: Plan) -> list[Verdict]:
    rounds = dict.fromkeys(["ours", F32, "ours-int8", BF16, Q8_0], 3)
    rounds |= dict.fromkeys([FLOAT32, BFLOAT16], 1)
    rows = plan.batch_size or BATCH_SIZE
    job = partial(workloads.batch, plan.small, rows=rows, new_tokens=_new(plan))
    targets = [
        Target("ours", 1.5, [F32]),
        _beside_transformers(plan),
        Target("ours-int8", 1.2, LLAMA),
    ]
    return judge(f"{rows} prompts", targets, run(plan, plan.small, rounds, job))


def prefix(plan: Plan) -> list[Verdict]:
    rows = plan.batch_size or 64
    job = partial(workloads.sharing, plan.small, rows=rows, new_tokens=plan.new_tokens or 16)
    records = run(plan, plan.small, {"ours-prefix": 3, "ours": 1}, job)
    work = f"{rows} prompts that share {workloads.SHARED_TOKENS} tokens"
    return judge(work, [Target("ours-prefix", 4, ["ours"])], records)


def file_one(plan: Plan) -> list[Verdict]:
    rounds = dict.fromkeys(["ours", BF16, "ours-draft", "ours-self"], 4) | {FLOAT32: 1}
    job = partial(workloads.asking, plan.large, plan.questions, rows=1, new_tokens=_new(plan))
    return same_text("one prompt of the file", run(plan, plan.large, rounds, job))


def file_batch(plan: Plan) -> list[Verdict]:
    rounds = dict.fromkeys(["ours", F32, "ours-int8", Q8_0, FLOAT32], 1)
    rows = plan.batch_size or min(8, len(plan.questions))
    job = partial(workloads.asking, plan.small, plan.questions, rows=rows, new_tokens=_new(plan))
    run(plan, plan.small, rounds, job)
    return []


def _new(plan: Plan) -> int:
    return plan.new_tokens or NEW_TOKENS


def _beside_transformers(plan: Plan) -> Target:
    return Target("ours", 3 if plan.stand_ins else 4, [FLOAT32])


def run(
    plan: Plan,
    model: Model,
    rounds: Mapping[str, int],
    job: Callable[[int], Job],
    figures: Sequence[str] = ("speed",),
) -> dict[str, Record]:
    rounds = {name: plan.rounds or rounds[name] for name in plan.chosen(list(rounds))}
    if not rounds:
        print("--only names none of this suite's contenders.")
        return {}
    jobs = [job(index) for index in range(max(rounds.values()) + 1)]
    if rounds.keys() & DRAFTING or "draft" in plan.options:
        jobs = _unrepeated(jobs)
    rows = len(jobs[0].prompts)
    lengths = [len(prompt) for each in jobs[:-1] for prompt in each.prompts]
    model.check_room(max(lengths), jobs[0].new_tokens)
    records = race(model, rounds, jobs, plan, figures)
    span = " to ".join(map(str, sorted({min(lengths), max(lengths)})))
    prompts = "one prompt" if rows == 1 else f"{rows} prompts"
    caption = f"{model.name}: {prompts} of {span} tokens, and {jobs[0].new_tokens} new ones."
    print_race(caption, dict(sorted(records.items())), figures)
    return records


def _unrepeated(jobs: Sequence[Job]) -> list[Job]:
    """Until the prompts start over, since a lookup remembers all that its engine has met."""
    kept = [*takewhile(lambda job: next(x for x in jobs if x.prompts == job.prompts) is job, jobs)]
    if len(kept) < 2:
        raise InputError("a draft needs two different prompts: one is for its check")
    return kept


def judge(
    work: str, targets: Sequence[Target], records: Mapping[str, Record], figure: str = "speed"
) -> list[Verdict]:
    label = f"{work}, decoding alone" if figure == "decoding_speed" else work
    ratios = [each.verdict(label, records, figure) for each in targets if each.name in records]
    return ratios + same_text(work, records)
