"""The suites that run on the CPU. Each prints one table."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from bench.common import table
from bench.sampler import logits, settings
from bench.sampler.case import Case, position_table
from bench.sampler.logits import HISTORY_LENGTH
from bench.sampler.peers import transformers_sampler
from bench.sampler.timing import host_turn, take_turns
from engine.sampling import SamplingBatch, SamplingParams, sample

OURS, AMAX, LLAMA, TRANSFORMERS = "Tokenrace", "torch.amax", "llama.cpp", "Transformers"
SHAPES = (
    *((32, vocab_size, "float32") for vocab_size in (32_000, 128_256, 151_936, 262_144)),
    *((rows, 151_936, "float32") for rows in (1, 8, 256)),
    (1, 32_000, "float32"),
    (256, 262_144, "float32"),
    (32, 151_936, "float16"),
    (32, 151_936, "bfloat16"),
)
TINY_VOCAB_SIZE = 64

Peers = Mapping[str, Callable[[Case], Callable[[], object]]]
Figures = dict[str, dict[str, dict[str, float]]]  # by logits, then settings, then contender


@dataclass(frozen=True)
class Plan:
    rows: int
    vocab_size: int
    rounds: int
    seconds: float  # of one turn
    model: str
    native_peers: Peers  # llama.cpp, if it is installed

    def per_row(self, case: Case, peers: Peers) -> dict[str, float]:
        """Microseconds a row on one thread, for ours, one read and each peer."""
        calls = {OURS: case.ours(), AMAX: case.read} | {name: peers[name](case) for name in peers}
        turns = {name: host_turn(call, self.seconds) for name, call in calls.items()}
        times = take_turns(turns, self.rounds)
        return {name: time / len(case.logits) for name, time in times.items()}


def peers(plan: Plan) -> Figures:
    model, real = logits.real(plan.model, plan.rows)
    zipf, gaussian = (make(plan.rows, plan.vocab_size) for make in (logits.zipf, logits.gaussian))
    kinds = [
        (model.rstrip("/").split("/")[-1], real, settings.COMMON),
        ("Zipf", zipf, settings.COMMON | settings.WITH_HISTORY),
        ("Gaussian", gaussian, settings.COMMON),
    ]
    others = {**plan.native_peers, TRANSFORMERS: transformers_sampler}
    caption = (
        f"Microseconds a row, for {plan.rows} rows in float32 on one thread. "
        f"Penalties see {HISTORY_LENGTH:,} tokens of history."
    )
    table.begin(caption, "logits", "settings", *_columns(others))
    figures: Figures = {}
    for kind, values, named_settings in kinds:
        label = f"{kind}, {values.shape[1]:,}"
        figures[label] = {}
        for name, params in named_settings.items():
            figures[label][name] = times = plan.per_row(Case(values, params), others)
            table.line(label, name, *_cells(times, others))
    return figures


def shapes(plan: Plan) -> None:
    caption = "Microseconds a row of Zipf logits on one thread, at T 0.8, top_k 50, top_p 0.9."
    table.begin(caption, "rows", "vocabulary", "dtype", *_columns(plan.native_peers))
    for rows, vocab_size, dtype in SHAPES:
        case = Case(logits.zipf(rows, vocab_size).to(getattr(torch, dtype)), [settings.TOP_K])
        times = plan.per_row(case, plan.native_peers)
        table.line(str(rows), f"{vocab_size:,}", dtype, *_cells(times, plan.native_peers))


def _columns(others: Peers) -> list[str]:
    return ["ours", f"`{AMAX}`", *others, "ours / amax", *(f"{name} / ours" for name in others)]


def _cells(times: Mapping[str, float], others: Peers) -> list[float]:
    ours = times[OURS]
    return [*times.values(), ours / times[AMAX], *(times[name] / ours for name in others)]


def threads(plan: Plan) -> None:
    caption = f"Microseconds a row, for {plan.rows} rows of {plan.vocab_size:,} Zipf logits."
    table.begin(caption, "settings", "one thread", "two threads", "speed-up", "amax's speed-up")
    values = logits.zipf(plan.rows, plan.vocab_size)
    for name, params in (settings.COMMON | settings.WITH_HISTORY).items():
        case = Case(values, params)
        turns = {}
        for count in (1, 2):
            torch.set_num_threads(count)  # so that the draws are checked on as many
            turns[f"{OURS} {count}"] = host_turn(case.ours(), plan.seconds, count)
            turns[f"{AMAX} {count}"] = host_turn(case.read, plan.seconds, count)
        one, one_read, two, two_read = take_turns(turns, plan.rounds).values()
        table.line(name, one / plan.rows, two / plan.rows, one / two, one_read / two_read)


def call(plan: Plan) -> None:
    row = logits.zipf(1, TINY_VOCAB_SIZE)
    batch = Case(row, [settings.PLAIN]).checked_batch()
    out = sample(row, batch, backend="cpu")
    # Passing positions has a cost of its own, so without them other seeds give the fresh noise.
    batches = itertools.cycle([SamplingBatch([SamplingParams(seed=seed)]) for seed in range(64)])
    positions = itertools.cycle(position_table(64, 1).unbind())
    calls: dict[str, Callable[[], object]] = {
        "sample(logits, batch)": lambda: sample(row, next(batches)),
        "sample(logits, batch, out=out)": lambda: sample(row, next(batches), out=out),
        "sample(logits, batch, positions)": lambda: sample(row, batch, next(positions)),
        "torch.amax(logits, dim=1)": lambda: torch.amax(row, dim=1),
    }
    table.begin(f"One row of {TINY_VOCAB_SIZE} logits at T 1, from Python.", "call", "microseconds")
    turns = {name: host_turn(each, plan.seconds) for name, each in calls.items()}
    for name, time in take_turns(turns, plan.rounds).items():
        table.line(f"`{name}`", time)


def worst(plan: Plan) -> None:
    gaussian = logits.gaussian(plan.rows, plan.vocab_size)
    ascending = gaussian.sort(dim=1).values
    kinds = {
        "Zipf": logits.zipf(plan.rows, plan.vocab_size),
        "Gaussian": gaussian,
        "ascending": ascending,
        "descending": ascending.flip(1),
        "all ties": torch.ones_like(gaussian),
    }
    # Both masks allow about half of every block, so that none can be skipped or taken whole.
    generator = torch.Generator().manual_seed(1)
    words = (plan.rows, -(-plan.vocab_size // 32))
    bitmask = torch.randint(-(2**31), 2**31, words, dtype=torch.int32, generator=generator)
    allowed = range(0, plan.vocab_size, 2)
    lines = [
        *((name, params, None) for name, params in settings.HARD.items()),
        ("a random bitmask", settings.PLAIN, bitmask),
        (f"{len(allowed):,} allowed ids", SamplingParams(allowed_token_ids=list(allowed)), None),
    ]
    caption = f"Reads (ours / amax), for {plan.rows} rows of {plan.vocab_size:,} on one thread."
    table.begin(caption, "settings", *kinds)
    for name, params, mask in lines:
        times = [plan.per_row(Case(values, [params], mask), {}) for values in kinds.values()]
        table.line(name, *(each[OURS] / each[AMAX] for each in times))
