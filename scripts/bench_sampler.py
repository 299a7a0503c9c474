"""Checks the sampler's draws, then times it beside one read of the logits and beside Transformers.

scripts/setup && .venv/bin/python scripts/bench_sampler.py
"""

import argparse
import dataclasses
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor

from engine.native import cpu_library
from engine.sampling import SamplingBatch, SamplingParams, Status, sample

SETTINGS = {
    "T 1": SamplingParams(),
    "T 0.8, top_p 0.95": SamplingParams(temperature=0.8, top_p=0.95),
    "T 0.8, top_k 50, top_p 0.9": SamplingParams(temperature=0.8, top_k=50, top_p=0.9),
}
CHECKED_POSITIONS = 4


def zipf_logits(rows: int, vocab_size: int) -> Tensor:
    """Probabilities fall as rank ** -1.3, and each row scatters the ranks in its own way."""
    ranks = torch.stack([torch.randperm(vocab_size) + 1 for _ in range(rows)])
    return -1.3 * ranks.float().log()


def transformers_sampler(params: SamplingParams) -> Callable[[Tensor], Tensor]:
    """What `generate` does with these settings."""
    processors = transformers.LogitsProcessorList()
    if params.temperature != 1:
        processors.append(transformers.TemperatureLogitsWarper(params.temperature))
    if params.top_k:
        processors.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(params.top_p))
    return lambda logits: torch.multinomial(processors(None, logits.float()).softmax(-1), 1)


def check_draws(logits: Tensor, batch: SamplingBatch) -> None:
    for position in range(CHECKED_POSITIONS):
        ours = sample(logits, batch, position, backend="cpu")
        expected = sample(logits, batch, position, backend="reference")
        if (ours.status != Status.OK).any() or not ours.token_ids.equal(expected.token_ids):
            sys.exit(f"the draws differ from the reference's at position {position}")


def seconds_per_call(call: Callable[[], object], seconds: float) -> float:
    """The mean, since a draw's cost depends on its winner."""
    call()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        call()
        calls += 1
    return elapsed / calls


def measure(logits: Tensor, params: SamplingParams, rounds: int) -> list[float]:
    """Microseconds a row for ours, amax and Transformers. They take turns, to share any drift."""
    batch = SamplingBatch(dataclasses.replace(params, seed=row) for row in range(len(logits)))
    check_draws(logits, batch)
    peer = transformers_sampler(params)
    # A step of a real loop: append moves every row on to fresh noise, and is timed too.
    contenders: list[Callable[[], object]] = [
        lambda: batch.append(sample(logits, batch, backend="cpu").token_ids),
        lambda: torch.amax(logits, dim=1),
        lambda: peer(logits),
    ]
    times = [[seconds_per_call(call, 0.2) for call in contenders] for _ in range(rounds)]
    return [statistics.median(column) * 1e6 / len(logits) for column in zip(*times, strict=True)]


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=32, help="rows in a call")
    parser.add_argument("--vocab-size", type=int, default=151_936, help="logits in a row")
    parser.add_argument("--threads", type=int, default=1, help="for all three contenders")
    parser.add_argument("--rounds", type=int, default=5, help="turns each; the median is shown")
    parser.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], default="float32", help="of logits"
    )
    args = parser.parse_args()
    if min(args.rows, args.vocab_size, args.threads, args.rounds) < 1:
        parser.error("--rows, --vocab-size, --threads and --rounds must be 1 or more")

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    logits = zipf_logits(args.rows, args.vocab_size).to(getattr(torch, args.dtype))
    print(
        f"{processor_name()}, {cpu_library().instruction_set}, threads: {args.threads}; "
        f"torch {torch.__version__}, Transformers {transformers.__version__}\n"
        f"{args.rows} rows of {args.vocab_size:,} Zipf logits in {args.dtype}; microseconds a row\n"
    )
    print("| settings | ours | `torch.amax` | Transformers | ours / amax | Transformers / ours |")
    print("|---|---|---|---|---|---|")
    for name, params in SETTINGS.items():
        ours, read, peer = measure(logits, params, args.rounds)
        times = f"{ours:.1f} | {read:.1f} | {peer:,.0f}"
        print(f"| {name} | {times} | {ours / read:.2f} | {peer / ours:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
