"""top_p_candidates, and the drafted token that wins a row by being a candidate."""

import math
import random

import pytest
import torch

from engine.sampling import SamplingBatch, SamplingParams, sample, top_p_candidates
from tests.host_reads import host_reads

NAN = math.nan


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("probs", "top_p", "ids", "length"),
    [
        ([0.001] * 1000, 1.0, [0, 1, 2, 3, 4], 5),
        ([0.001] * 1000, 0.95, [0, 1, 2, 3, 4], 5),
        ([0.6, 0.3, 0.1], 0.8, [0, 1, 0, 0, 0], 2),
        ([0.1, 0.3, 0.6], 0.0, [2, 2, 2, 2, 2], 1),
        ([0.25, 0.5, 0.25], 0.75, [1, 0, 1, 1, 1], 2),
        ([2.0, 0.0, 3.0], 1.0, [2, 0, 2, 2, 2], 2),  # at 1 no sum is taken, and 0 is not positive
        ([NAN, 0.5, NAN, 0.25], 0.9, [1, 3, 1, 1, 1], 2),
        ([NAN, -0.0, 0.0], 0.9, [0, 0, 0, 0, 0], 1),
        ([1.0], 0.5, [0, 0, 0, 0, 0], 1),
    ],
)
def test_candidates_worked_by_hand(where, dtype, probs, top_p, ids, length):
    probs = torch.tensor([probs], dtype=dtype, device=where)
    with host_reads() as reads:
        scores, token_ids, lengths = top_p_candidates(probs, top_p)
    assert (token_ids.tolist(), lengths.tolist(), reads) == ([ids], [length], [])
    assert scores.tolist() == [probs[0, ids[:length]].nan_to_num().tolist() + [0] * (5 - length)]


def test_candidates_are_those_of_a_plain_sort(where):
    rng = random.Random(0)
    for _ in range(200):
        row = [rng.choice([0, 1, 1, 2, 5]) / 64 for _ in range(rng.choice([1, 7, 300]))]
        top_p, window = rng.choice([rng.random(), 0.25]), rng.choice([1, 5, 40])
        order = sorted(range(len(row)), key=lambda i: (-row[i], i))[:window]
        kept = [i for n, i in enumerate(order) if row[i] and sum(row[j] for j in order[:n]) < top_p]
        _, token_ids, lengths = top_p_candidates(torch.tensor([row], device=where), top_p, window)
        assert token_ids[0, : lengths[0]].tolist() == (kept or order[:1])


def test_no_rows_give_no_candidates(where):
    results = top_p_candidates(torch.empty(0, 9, device=where), 0.5, window=3)
    assert [each.shape for each in results] == [(0, 3), (0, 3), (0,)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_p", each) for each in (-0.1, 1.5, NAN, True)]
    + [("window", each) for each in (0, 2.5, True)]
    + [("probs", each) for each in (torch.ones(3), torch.ones(2, 0), torch.ones(2, 3).int())],
)
def test_a_bad_argument_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        top_p_candidates(**{"probs": torch.ones(2, 3), "top_p": 0.5} | {name: value})


@pytest.mark.parametrize(
    ("settings", "window", "candidates"),
    [
        ({}, 3, {70, 5, 130}),
        ({}, 1, {70}),
        ({}, 200, {70, 5, 130, 131, 0}),  # but none of those at -inf
        ({"temperature": 1e-3}, 2, {70, 5}),  # although its weight rounds to 0
        ({"temperature": 0}, 3, {70}),
        ({"top_k": 2}, 3, {70, 5}),
        ({"top_p": 0.6}, 5, {70, 5}),  # the weights before them are 0, 0.45 and 0.72 of all
        ({"min_p": 0.2}, 5, {70, 5, 130, 131}),
        ({"banned_token_ids": [5], "logit_bias": {0: 5.0}}, 3, {0, 70, 130}),
        ({"presence_penalty": 9}, 3, {5, 130, 131}),
    ],
)
def test_a_drafted_token_wins_if_it_is_among_the_first_that_are_kept(
    backend, settings, window, candidates
):
    logits = torch.full((200,), -math.inf)
    logits[[70, 5, 130, 131, 0]] = torch.tensor([4, 3.5, 2.75, 2.75, 1])
    drafted = torch.tensor([-1, 0, 5, 9, 70, 130, 131]).repeat(20)
    logits, positions = logits.expand(len(drafted), -1), torch.arange(len(drafted))
    batch = SamplingBatch([SamplingParams(seed=1, **settings)], None, [[70]])
    rows = batch.select(torch.zeros_like(drafted), torch.ones_like(drafted))
    draws = sample(logits, rows, positions, backend=backend).token_ids

    rows.drafted, rows.candidate_window = drafted, window
    expected = drafted.where(torch.isin(drafted, torch.tensor([*candidates])), draws)
    assert sample(logits, rows, positions, backend=backend).token_ids.equal(expected)


def test_a_list_of_probabilities_is_refused():
    with pytest.raises(ValueError, match="probs must be a torch tensor, not a list"):
        top_p_candidates([[0.6, 0.4]], 0.8)
