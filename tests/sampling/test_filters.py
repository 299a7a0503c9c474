"""Rows that can be checked by hand, and filters held against Transformers'."""

import math

import pytest
import torch
import transformers

from engine.sampling import SamplingParams
from engine.sampling.reference import kept_weights

INF = math.inf


@pytest.mark.parametrize(
    ("logits", "settings", "kept"),
    [
        ([0.0] * 19, {"top_p": 0.9999999}, range(19)),
        ([0.0] * 4, {"top_p": 0.5}, [0, 1]),
        ([0.0] * 4, {"top_p": 0.51}, [0, 1, 2]),
        ([0.0] * 10, {"top_p": 0.3}, [0, 1, 2]),
        ([7.0] * 1000, {"top_p": 0.003}, [0, 1, 2]),
        ([math.log(p) for p in [0.15, 0.1, *[0.05] * 15]], {"top_k": 1, "top_p": 0.8}, [0]),
        ([1.0, 3.0, 2.0], {"top_p": 0}, [1]),
        ([1.0, 3.0, 2.0], {"top_p": 1e-9}, [1]),
        ([1.0, 5.0, 5.0, 2.0], {"top_k": 1}, [1]),
        ([1.0, 5.0, 5.0, 2.0], {"temperature": 0}, [1]),
        ([1.0, 5.0, 5.0, 2.0, 5.0], {"top_k": 2}, [1, 2]),
        ([-0.0, 0.0, -0.0, 0.0], {"top_k": 3}, [0, 1, 2]),
        ([-0.0, 0.0], {"temperature": 0}, [0]),
        ([0.0, -INF], {"temperature": 1e39}, [0]),
        ([3e38, -3e38, -INF], {"temperature": 1e39, "top_k": 2}, [0]),
        ([0.0, -INF, 0.0, -INF], {"top_k": 3}, [0, 2]),
        ([1.0, 2.0, 2.0, 1.999], {"min_p": 1}, [1, 2]),
        # Weights 1, 0.61, 0.37 and 0.22; at T 2, 1, 0.78, 0.61 and 0.47.
        ([0.0, -0.5, -1.0, -1.5], {"min_p": 0.5}, [0, 1]),
        ([0.0, -0.5, -1.0, -1.5], {"min_p": 0.5, "temperature": 2}, [0, 1, 2]),
        # top_p is a share of what top_k kept, and not of what min_p kept.
        ([0.0] * 8, {"top_k": 4, "top_p": 0.5}, [0, 1]),
        ([0.0, 0.0, *[-1.0] * 6], {"min_p": 0.9, "top_p": 0.4}, [0, 1]),
    ],
)
def test_exactly_the_kept_tokens_are_drawn(draws, logits, settings, kept):
    assert set(draws(logits, **settings)) == set(kept)


@pytest.mark.parametrize("temperature", [1e-5, 1e-39, 1e-50])
def test_a_tiny_temperature_takes_the_largest_float16_logit(draws, temperature):
    logits = torch.tensor([3, 2, 11], dtype=torch.float16)
    assert set(draws(logits, temperature=temperature)) == {2}


@pytest.mark.parametrize("top_k", [-1, 100, 101, 2**31, 2**32 + 1, 10**30])
def test_a_top_k_past_the_vocabulary_keeps_all(draws, top_k):
    logits = torch.linspace(0, 1, 100)
    assert draws(logits, top_k=top_k) == draws(logits)


def test_a_masked_token_never_wins_even_at_a_flat_temperature(draws):
    logits = torch.zeros(640).index_fill(0, torch.arange(1, 640), -INF)
    assert set(draws(logits, 2000, temperature=1e30)) == {0}


def test_flushing_subnormals_does_not_disturb_ties_at_zero(draws):
    torch.set_flush_denormal(True)
    try:
        assert set(draws([0.0] * 200, top_k=10, top_p=0.3)) == {0, 1, 2}
    finally:
        torch.set_flush_denormal(False)


def kept_by_transformers(logits, params):
    warpers = [transformers.TemperatureLogitsWarper(params.temperature)]
    if params.top_k:
        warpers.append(transformers.TopKLogitsWarper(params.top_k))
    warpers += [
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits.double()).isfinite()


FILTERS = [
    {"top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.3},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.4, "top_k": 30, "top_p": 0.9, "min_p": 0.25},
]


@pytest.mark.parametrize("settings", FILTERS)
def test_the_reference_keeps_what_transformers_keeps(settings):
    logits = 3 * torch.randn(50, 2000, generator=torch.Generator().manual_seed(0))
    params = SamplingParams(**settings)
    assert (kept_weights(logits, [params] * 50) > 0).equal(kept_by_transformers(logits, params))


@pytest.mark.parametrize("settings", FILTERS)
def test_every_backend_draws_all_that_transformers_keeps_and_no_more(draws, settings):
    logits = torch.randn(150, generator=torch.Generator().manual_seed(1))
    kept = kept_by_transformers(logits[None], SamplingParams(**settings))[0]
    assert set(draws(logits, 3000, **settings)) == set(kept.nonzero().flatten().tolist())
