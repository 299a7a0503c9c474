"""Seeded property tests: each native build returns the reference's token and status."""

import pytest
import torch

from engine.sampling import SamplingBatch, SamplingParams, Status, sample
from engine.sampling.packing import DTYPES
from tests.exact import threads
from tests.sampling.random_calls import random_call

SIZES = [1, 2, 63, 64, 65, 1000, 4097, 50_257]


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        pytest.param(size, dtype, marks=() if dtype == DTYPES[at % 3] else pytest.mark.exhaustive)
        for at, size in enumerate(SIZES)
        for dtype in DTYPES
    ],
    ids=str,
)
def test_native_draws_equal_the_references(native_backend, size, dtype):
    for seed in (2 * size, 2 * size + 1):
        logits, batch, options = random_call(seed, size, dtype, 16 if size > 10_000 else 100)
        ours = sample(logits, batch, backend=native_backend, **options)
        expected = sample(logits, batch, backend="reference", **options)
        assert ours.status.tolist() == expected.status.tolist()
        assert ours.token_ids.tolist() == expected.token_ids.tolist()
        assert (expected.status == Status.OK).any()


@pytest.mark.parametrize("size", [pytest.param(151_936, marks=pytest.mark.exhaustive), 262_144])
def test_the_widest_vocabularies_in_use_agree_too(native_backend, size):
    logits, batch, options = random_call(size, size, torch.bfloat16, 6)
    ours = sample(logits, batch, backend=native_backend, **options)
    assert ours.token_ids.equal(sample(logits, batch, backend="reference", **options).token_ids)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x: x,
        lambda x: x.sort(descending=True).values,
        lambda x: x.round(),  # thousands of ties, among them 0.0 and -0.0
        lambda x: x.bfloat16().float(),
        lambda x: x.sign() * torch.exp2(x.abs() * 30 - 149),  # subnormals, and every exponent above
    ],
    ids=["gaussian", "sorted", "rounded", "bfloat16", "geometric"],
)
def test_top_k_ends_at_the_very_token_where_a_sort_puts_it(native_backend, shape):
    """A drafted token wins its row if it is kept, and cannot win otherwise."""
    row = shape(torch.randn(20_000, generator=torch.Generator().manual_seed(0)))
    order = (row + 0.0).argsort(descending=True, stable=True)
    ks = torch.tensor([2, 50, 313, 4096, 4097, 10_000, 19_999])
    batch = SamplingBatch(SamplingParams(seed=0, top_k=k) for k in ks.tolist())
    batch.candidate_window = len(row)
    for drafted, is_kept in ((order[ks - 1], True), (order[ks], False)):
        batch.drafted = drafted
        drawn = sample(row.expand(len(ks), -1), batch, backend=native_backend).token_ids
        assert (drawn == drafted).tolist() == [is_kept] * len(ks)


def test_a_history_may_hold_every_token_many_times(native_backend):
    generator = torch.Generator().manual_seed(0)
    history = torch.randint(30_000, (2, 200_000), generator=generator)
    logits = torch.randn(2, 30_000, generator=generator)
    batch = SamplingBatch(
        [SamplingParams(seed=1, frequency_penalty=-1, top_p=0.9)] * 2, None, history
    )
    expected = sample(logits, batch, backend="reference").token_ids
    assert sample(logits, batch, backend=native_backend).token_ids.equal(expected)


@pytest.mark.thousands_of_rows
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
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(sample(logits, batch, backend=native_backend, **options).token_ids)
    assert results[0].equal(results[1])
