"""Seeded property tests: each native build returns the reference's token and status."""

import math
import random

import pytest
import torch

from engine.sampling import SamplingBatch, SamplingParams, Status, sample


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
    return logits, batch, {"positions": positions, "bitmask": bitmask if seed % 2 else None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 1000, 4097, 50_257])
def test_native_draws_equal_the_references(native_backend, size, dtype):
    for seed in (2 * size, 2 * size + 1):
        logits, batch, options = random_call(seed, size, dtype, 16 if size > 10_000 else 100)
        ours = sample(logits, batch, backend=native_backend, **options)
        expected = sample(logits, batch, backend="reference", **options)
        assert ours.status.tolist() == expected.status.tolist()
        assert ours.token_ids.tolist() == expected.token_ids.tolist()
        assert (expected.status == Status.OK).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern_is_read_as_torch_reads_it(native_backend, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.float().argsort()]  # neighbours are the hardest to tell apart
    logits = torch.stack([values[:-1], values[1:]], 1)
    batch = SamplingBatch([SamplingParams(temperature=0)] * len(logits))
    ours = sample(logits, batch, backend=native_backend)
    expected = sample(logits.float(), batch, backend=native_backend)
    assert ours.token_ids.equal(expected.token_ids)
    assert ours.status.equal(expected.status)


def test_the_number_of_threads_changes_nothing(native_backend):
    logits, batch, options = random_call(5, 5000, torch.float32, 100)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(sample(logits, batch, backend=native_backend, **options).token_ids)
    finally:
        torch.set_num_threads(threads)
    assert results[0].equal(results[1])
