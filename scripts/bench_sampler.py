"""Checks the sampler's draws, then times it beside one read of the logits and beside its peers.

scripts/setup bench && .venv/bin/python scripts/bench_sampler.py
"""

import argparse
import importlib.util
from pathlib import Path

import torch
from bench.common import machine
from bench.sampler import gpu, suites

CPU_SUITES = {
    "peers": suites.peers,
    "shapes": suites.shapes,
    "threads": suites.threads,
    "call": suites.call,
    "worst": suites.worst,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda runs the gpu suite alone")
    add("--suite", nargs="+", choices=[*CPU_SUITES, "gpu"], help="None runs all of the device's")
    add("--rounds", type=int, default=7, help="turns each; the median is shown")
    add("--seconds", type=float, default=0.05, help="of a turn on the CPU")
    add("--rows", type=int, default=32, help="in a call of peers, threads and worst")
    add("--vocab-size", type=int, default=151_936, help="of their made-up logits")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="gives peers its real logits")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the figures of peers here")
    args = parser.parse_args()

    available = ["gpu"] if args.device == "cuda" else list(CPU_SUITES)
    args.suite = args.suite or available
    if not set(args.suite) <= set(available):
        parser.error(f"--device {args.device} runs only these suites: {', '.join(available)}")
    if min(args.rows, args.vocab_size, args.rounds, args.seconds) <= 0:
        parser.error("--rows, --vocab-size, --rounds and --seconds must be above 0")
    if args.chart and ("peers" not in args.suite or not args.chart.parent.is_dir()):
        parser.error("--chart needs the peers suite, and a folder that exists")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib; `scripts/setup bench` installs it")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    return args


def native_peers() -> suites.Peers:
    if not importlib.util.find_spec("llama_cpp"):
        return {}
    from bench.sampler import llama

    return {suites.LLAMA: llama.sampler}


def run_on_cpu(args: argparse.Namespace) -> None:
    hardware = machine.hardware()
    print(f"{hardware}; {machine.software()}")
    plan = suites.Plan(
        args.rows, args.vocab_size, args.rounds, args.seconds, args.model, native_peers()
    )
    for name in args.suite:
        print(f"\n### {name}\n")
        figures = CPU_SUITES[name](plan)
        if figures and args.chart:
            from bench.sampler import chart

            chart.draw(figures, f"{hardware}; one thread, {args.rows} rows of float32", args.chart)


def main() -> None:
    args = parse_arguments()
    if args.device == "cpu":
        run_on_cpu(args)
    else:
        print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}\n\n### gpu\n")
        gpu.suite(args.device, args.rounds)


if __name__ == "__main__":
    main()
