"""The suite that runs on a GPU. It needs no model, no network and no llama.cpp."""

import importlib.util
import sys
from collections.abc import Callable

import torch

from bench.common import table
from bench.sampler import logits, settings
from bench.sampler.case import Case, position_table
from bench.sampler.peers import flashinfer_sampler, sorting_sampler
from bench.sampler.timing import graph_turn, queued_turn, take_turns
from engine.sampling import sample

VOCAB_SIZE = 128_256
ROWS = (1, 32, 128)
ROTATED_BYTES = 150 * 2**20  # three times an H100's L2 cache
FEWEST_CALLS = 24  # in a graph, so that starting it costs little beside them
LINES = {
    "T 1": (settings.PLAIN, torch.float32),
    "T 0.8, top_k 50, top_p 0.9": (settings.TOP_K, torch.float32),
    "T 0.8, top_p 0.95": (settings.TOP_P, torch.float32),
    "T 1, penalties": (settings.PENALTIES, torch.float32),
    "T 0.8, top_k 50, top_p 0.9, bfloat16": (settings.TOP_K, torch.bfloat16),
}


def suite(device: str, rounds: int) -> None:
    caption = (
        f"Microseconds a call on Zipf logits of {VOCAB_SIZE:,}, in float32 unless marked, "
        "as ours / `torch.amax` / a sort-based torch sampler"
        + (" / FlashInfer." if _has_flashinfer() else ". FlashInfer is not installed.")
    )
    table.begin(caption, "settings", *(f"{rows} row{'s' * (rows > 1)}" for rows in ROWS))
    values = logits.zipf(max(ROWS), VOCAB_SIZE)
    for name, (params, dtype) in LINES.items():
        times = [
            _per_call(Case(values[:rows].to(dtype), [params]), device, rounds) for rows in ROWS
        ]
        table.line(name, *(" / ".join(map(table.figure, each)) for each in times))


def _per_call(case: Case, device: str, rounds: int) -> list[float]:
    batch = case.checked_batch(device)
    # Each call reads the next copy, so that its logits come from memory and not from the cache.
    copies = -(-ROTATED_BYTES // case.logits.nbytes)
    buffers = case.logits.to(device).repeat(copies, 1, 1).unbind()
    inputs = buffers * -(-FEWEST_CALLS // copies)
    positions = position_table(len(inputs), len(batch)).to(device)
    out = sample(inputs[0], batch, backend=device)
    sort = sorting_sampler(case.settings[0], case.history.to(device))
    calls: dict[str, Callable[[int], object]] = {
        "sort": lambda i: sort(inputs[i]),
        "amax": lambda i: torch.amax(inputs[i], dim=1),
        "ours": lambda i: sample(inputs[i], batch, positions[i], backend=device, out=out),
    }
    turns = {name: graph_turn(call, len(inputs), positions) for name, call in calls.items()}
    if _has_flashinfer() and not case.settings[0].has_penalty:
        peer = flashinfer_sampler(case.settings[0])
        turns = {"flashinfer": queued_turn(lambda i: peer(inputs[i]), len(inputs))} | turns
    times = take_turns(turns, rounds)

    # Ours had the last turn. A graph that missed its kernel would look very fast.
    direct = sample(inputs[-1], batch, positions[-1], backend=device)
    if not out.token_ids.equal(direct.token_ids):
        sys.exit("the graph's draws differ from those of a direct call")
    return [*reversed(times.values())]


def _has_flashinfer() -> bool:
    return importlib.util.find_spec("flashinfer") is not None
