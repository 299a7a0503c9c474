"""Times each kind of draft beside `draft: none`, on a CPU, and exits with 1 if a text changes.

.venv/bin/python scripts/bench_drafts.py --prompts mt-bench.jsonl
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from bench.common import machine
from bench.drafts import contest, figures, renaming, suites
from bench.drafts.suites import Plan, Work
from bench.engine.inputs import read_questions
from bench.engine.job import TEMPERATURE, TOP_P
from bench.engine.models import Model
from bench.engine.report import Verdict, judged, print_verdicts
from bench_engine import LARGEST, SMOLLM2, engine_option

from engine.errors import InputError

# Each suite's model.
SUITES = dict.fromkeys(["default", "batch", "extraction", "edit"], SMOLLM2[0])
SUITES |= {"batch": SMOLLM2[1], "models": LARGEST}
ASKING = {"default", "batch", "models"}  # which read --prompts


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=[*SUITES], help="by default, all")
    add("--prompts", type=Path, metavar="FILE.jsonl", help='a "prompt" and a "category" a line')
    at_once = "prompts at once, in default and models (1 4 16)"
    add("--sequences", nargs="+", type=count, default=[1, 4, 16], metavar="N", help=at_once)
    add("--llama-server", type=Path, metavar="PROGRAM", help="races llama.cpp in models")
    add("--runs", type=count, help="each on new engines, in place of a suite's own number")
    add("--rows", type=count, help="prompts in a run, in place of a suite's own number")
    add("--new-tokens", type=count, help="for each prompt, but in extraction")
    add("--model", help="in place of each suite's own size of SmolLM2")
    add("--draft", default=SMOLLM2[1], metavar="MODEL", help="in place of SmolLM2 135M")
    add("--threads", type=count, default=torch.get_num_threads(), help="for all (%(default)s)")
    add("--option", nargs="+", type=engine_option, default=[], help="NAME=VALUE, for our drafts")
    store = Path(__file__).parents[1] / "build" / "bench"
    add("--store", type=Path, default=store, help="keeps converted models (build/bench)")
    args = parser.parse_args()
    if not args.prompts and (needy := ASKING.intersection(args.suite)):
        parser.error(f"the {min(needy)} suite needs --prompts")
    if args.llama_server and not os.access(args.llama_server, os.X_OK):
        parser.error(f"--llama-server {args.llama_server} is not a program")
    return args


def make_plan(suite: str, args: argparse.Namespace) -> Plan:
    model, small = (Model(name, args.store) for name in (args.model or SUITES[suite], args.draft))
    new_tokens = args.new_tokens or suites.NEW_TOKENS
    return Plan(
        model,
        small,
        questions=read_questions(args.prompts, [model], new_tokens) if suite in ASKING else {},
        threads=args.threads,
        options=dict(args.option),
        llama_server=args.llama_server and args.llama_server.resolve(),
        runs=args.runs,
        rows=args.rows,
        new_tokens=args.new_tokens,
    )


def works(suite: str, plan: Plan, sequences: list[int]) -> Iterator[Work]:
    if suite == "extraction":
        yield suites.extracting(plan)
    elif suite == "edit":
        yield suites.editing(plan)
    elif suite == "batch":
        yield suites.default(plan, min(suites.BATCH_SIZE, plan.rows or suites.BATCH_SIZE))
    else:
        make = suites.default if suite == "default" else suites.models
        yield from (make(plan, each) for each in sequences)


def measure(suite: str, work: Work, model: Model) -> tuple[list[Verdict], Verdict]:
    """The verdicts on its speed, and the one on its text."""
    runs = [
        contest.run(model, work.starts, jobs, work.first_token, turn)
        for turn, jobs in enumerate(work.runs)
    ]
    texts = [each for lap in runs[0][contest.PLAIN] for each in lap.answer.token_ids]
    label = f"{model.name}, {work.name}"
    sizes = f"{len(runs)} x {len(texts)} prompts, with {sum(map(len, texts)) / len(texts):.0f}"
    figures.print_runs(f"{label}: {sizes} new tokens each.", runs)
    if work.categories:
        figures.print_categories(runs, work.categories)
    if suite == "edit":
        reply = renaming.renamed_start() + model.tokenizer.decode(texts[0])
        print(f"The reply {renaming.describe_copy(reply)}.\n")
    changed = figures.changed(runs)
    found = f"changed by {', '.join(changed)}" if changed else "the same"
    text = judged(f"{label}: the text", found, f"as with {contest.PLAIN}", not changed)
    return [verdict for each in work.targets for verdict in each.verdicts(label, runs)], text


def run(args: argparse.Namespace) -> int:
    plans = {suite: make_plan(suite, args) for suite in args.suite}
    print(f"- {machine.hardware()}, {args.threads} threads\n- {machine.software()}")
    changes = "".join(f"; our drafts with {name}={value}" for name, value in args.option)
    print(f"- T {TEMPERATURE} and top_p {TOP_P}, unless greedy is named{changes}\n")
    found = []
    for suite, plan in plans.items():
        print(f"### {suite}\n", flush=True)
        found += [measure(suite, work, plan.model) for work in works(suite, plan, args.sequences)]
    print("### targets\n")
    verdicts = [verdict for speeds, text in found for verdict in (*speeds, text)]
    print_verdicts("A ratio is the median of the runs', with their range.", verdicts)
    return int(any(text.result != "met" for _, text in found))


def main() -> int:
    try:
        return run(parse_arguments())
    except InputError as error:
        print(f"bench_drafts.py: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
