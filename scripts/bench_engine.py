"""Checks the engine's tokens, then times it beside Transformers and llama.cpp, on a CPU.

scripts/setup bench && .venv/bin/python scripts/bench_engine.py
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from bench.common import machine
from bench.engine import (
    busy,
    cold_start,
    contenders,
    families,
    four_bits,
    memory,
    perplexity,
    speed,
)
from bench.engine.inputs import read_questions, read_windows
from bench.engine.job import TEMPERATURE, TOP_P
from bench.engine.models import Model
from bench.engine.plan import Plan
from bench.engine.report import print_verdicts

from engine.errors import InputError, one_line
from engine.options.declare import unknown_option
from engine.options.engine import EngineOptions

GGUF_SUITES = {
    "gguf-one": four_bits.one,
    "gguf-prompt": four_bits.prompt,
    "gguf-batch": four_bits.batch,
    "gguf-long": four_bits.long,
    "gguf-start": cold_start.suite,
    "gguf-memory": four_bits.peak_memory,
    "gguf-perplexity": perplexity.suite,
}
SUITES = {
    "one": speed.one,
    "batch": speed.batch,
    "prefix": speed.prefix,
    "file-one": speed.file_one,
    "file-batch": speed.file_batch,
    "busy": busy.suite,
    "memory": memory.suite,
    "families": families.suite,
    **GGUF_SUITES,
}
NEEDS = {"file-one": "prompts", "file-batch": "prompts", "gguf-perplexity": "text"}
LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = "openai-community/gpt2-medium", "distilbert/distilgpt2"


def engine_option(text: str) -> tuple[str, Any]:
    known = {name: each for name, each in EngineOptions.declared().items() if name != "model"}
    name, equals, value = text.partition("=")
    name = name.replace("-", "_")
    try:
        if not equals:
            raise InputError(f"expected NAME=VALUE, such as draft_tokens=4, not {text!r}")
        if name not in known:
            raise InputError(unknown_option(name, known))
        return name, known[name].check(yaml.safe_load(value))
    except (InputError, yaml.YAMLError) as error:
        raise argparse.ArgumentTypeError(one_line(error)) from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, names = parser.add_argument, contenders.NAMES
    add(
        "--suite",
        nargs="+",
        choices=[*SUITES, "gguf"],
        help="gguf is all that start so; by default, all but those and families",
    )
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"of {', '.join(names)}")
    add("--prompts", type=Path, metavar="FILE.jsonl", help='a "prompt" a line, for the file suites')
    add("--text", type=Path, metavar="FILE", help="for gguf-perplexity, such as WikiText-2")
    windows = f"of {perplexity.WINDOW} tokens, from --text (%(default)s)"
    add("--windows", type=int, default=perplexity.WINDOWS, help=windows)
    add("--rounds", type=int, help="turns each; by default 1 to 7, and the fewest for the slowest")
    add("--batch-size", type=int, help="prompts at once, in place of a suite's own number")
    add("--new-tokens", type=int, help="for each prompt, in place of a suite's own number")
    add("--models", nargs=2, metavar=("LARGE", "SMALL"), help="in place of SmolLM2 360M and 135M")
    add("--largest", default=LARGEST, metavar="MODEL", help="in place of SmolLM2 1.7B")
    add("--threads", type=int, default=torch.get_num_threads(), help="for all (%(default)s)")
    add("--option", nargs="+", type=engine_option, default=[], help="NAME=VALUE, for our engine")
    add("--all-settings", action="store_true", help="of llama.cpp, not only the likely winners")
    store = Path(__file__).parents[1] / "build" / "bench"
    add("--store", type=Path, default=store, help="keeps converted models (build/bench)")
    args = parser.parse_args()

    missing = {suite for suite, flag in NEEDS.items() if not getattr(args, flag)}
    for suite in sorted(missing.intersection(args.suite or [])):
        parser.error(f"the {suite} suite needs --{NEEDS[suite]}")
    named = args.suite or [suite for suite in SUITES if suite not in {"families", *GGUF_SUITES}]
    suites = [suite for name in named for suite in (GGUF_SUITES if name == "gguf" else [name])]
    args.suite = [suite for suite in suites if suite not in missing]
    floors = {"rounds": 1, "batch_size": 1, "threads": 1, "new_tokens": 2, "windows": 2}
    for flag, least in floors.items():
        if (value := getattr(args, flag)) is not None and value < least:
            parser.error(f"--{flag.replace('_', '-')} must be at least {least}")
    return args


def find_models(names: list[str] | None, store: Path) -> tuple[Model, Model, bool]:
    """The large and the small one, and whether they stand in for SmolLM2."""
    try:
        large, small = (Model(name, store) for name in names or SMOLLM2)
        return large, small, False
    except InputError as error:
        if names:
            raise
        print(f"{error}\nSo {' and '.join(STAND_INS)} stand in, with their own targets.\n")
    large, small = (Model(name, store) for name in STAND_INS)
    return large, small, True


def make_plan(args: argparse.Namespace) -> Plan:
    large, small, stand_ins = find_models(args.models, args.store)
    new_tokens = args.new_tokens or speed.NEW_TOKENS
    needs_largest = any(suite in GGUF_SUITES and suite != "gguf-long" for suite in args.suite)
    largest = Model(args.largest, args.store) if needs_largest else large
    windows = read_windows(args.text, largest, args.windows, perplexity.WINDOW) if args.text else []
    questions = read_questions(args.prompts, [large, small], new_tokens) if args.prompts else {}
    return Plan(
        large,
        small,
        largest,
        stand_ins,
        threads=args.threads,
        all_settings=args.all_settings,
        options=dict(args.option),
        only=args.only,
        rounds=args.rounds,
        batch_size=args.batch_size,
        new_tokens=args.new_tokens,
        store=args.store,
        questions=list(questions),
        windows=windows,
    )


def run(args: argparse.Namespace) -> None:
    plan = make_plan(args)
    torch.set_num_threads(plan.threads)
    print(f"- {machine.hardware()}, {plan.threads} threads\n- {machine.software()}")
    changes = "".join(f"; ours with {name}={value}" for name, value in plan.options.items())
    print(f"- T {TEMPERATURE} and top_p {TOP_P}{changes}")
    verdicts = []
    for name in args.suite:
        print(f"\n### {name}\n", flush=True)
        verdicts += SUITES[name](plan)
    if verdicts:
        print("\n### targets\n")
        print_verdicts("A ratio is the median of the rounds', with their range.", verdicts)


def main() -> None:
    try:
        run(parse_arguments())
    except InputError as error:
        print(f"bench_engine.py: error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
