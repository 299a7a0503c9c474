"""Seeded rows and settings, of every kind that a backend treats apart."""

import math
import random

import torch

from engine.sampling import SamplingBatch, SamplingParams


def random_row(rng, size):
    x = torch.randn(size) * rng.choice([0.01, 1, 3, 10])
    shape = rng.choice(["gaussian", "zipf", "ties", "flat", "sorted", "sparse", "huge"])
    if shape == "zipf":
        x = -1.3 * (torch.randperm(size) + 1).log()
    elif shape == "ties":
        x = x.round()
    elif shape == "flat":
        x = torch.full((size,), rng.choice([0.0, -7.0]))
    elif shape == "sorted":
        x = x.sort(descending=rng.random() < 0.5).values
    elif shape == "sparse":
        x[torch.rand(size) < rng.choice([0.5, 0.99])] = -math.inf
    elif shape == "huge":
        x = x.clamp(-3, 3) * rng.choice([1e-42, 1e-6, 2e4, 1e38])
    if rng.random() < 0.04:
        x[rng.randrange(size)] = rng.choice([math.nan, -math.nan, math.inf])
    return x


def random_params(rng, size):
    def some_ids():
        return rng.choices(range(size), k=rng.choice([1, 5, 300]))

    choices = {
        "temperature": rng.choice([0, 1e-35, 0.05, 0.7, 1.3, 5, 1e35]),
        "top_k": rng.choice([1, 2, 10, 50, size // 64, size // 2, size - 1]),
        "top_p": rng.choice([0, 0.001, 0.95, rng.random(), rng.random()]),
        "min_p": rng.choice([1e-9, 0.05, rng.random()]),
        "repetition_penalty": rng.choice([0.5, 1.2, 1e6]),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": {token: rng.choice([-100, 0.5, 8]) for token in some_ids()},
        "allowed_token_ids": some_ids(),
        "banned_token_ids": some_ids(),
        "stop_token_ids": some_ids(),
        "min_tokens": rng.randrange(20),
        "ignore_eos": True,
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.35}
    return SamplingParams(seed=rng.getrandbits(64), **chosen)


def random_call(seed, size, dtype, rows):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def histories():
        return [rng.choices(range(size), k=rng.choice([0, 10, 400])) for _ in range(rows)]

    logits = torch.stack([random_row(rng, size) for _ in range(rows)]).to(dtype)
    params = [random_params(rng, size) for _ in range(rows)]
    batch = SamplingBatch(params, histories(), histories(), [rng.randrange(size)])
    bitmask = torch.randint(-(2**31), 2**31, (rows, -(-size // 32)), dtype=torch.int32)
    positions = torch.randint(2**32, (rows,))
    if seed % 3 == 0:
        best = logits.float().topk(min(size, 8)).indices
        batch.drafted, batch.candidate_window = best[:, rng.randrange(best.shape[1])].clone(), 5
    return logits, batch, {"positions": positions, "bitmask": bitmask if seed % 2 else None}
