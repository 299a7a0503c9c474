"""Draws follow the softmax, by a test that wrong samplers fail."""

import numpy
import pytest
import scipy
import torch

from engine.sampling import SamplingBatch, SamplingParams, sample
from engine.sampling.noise import noise

DRAWS = 20_000
LEVEL = 1e-3
LOGITS = torch.randn(130, generator=torch.Generator().manual_seed(0))  # three blocks


def p_value(tokens, probabilities):
    counts = numpy.bincount(tokens, minlength=len(probabilities))
    possible = probabilities > 0
    if counts[~possible].any():
        return 0.0
    return scipy.stats.chisquare(counts[possible], probabilities[possible] * len(tokens)).pvalue


def probabilities(temperature=1.0, top_k=130, top_p=1.0):
    p = scipy.special.softmax(LOGITS.double().numpy() / temperature)
    order = numpy.argsort(-p)[:top_k]
    order = order[: 1 + numpy.searchsorted(p[order].cumsum() / p[order].sum(), top_p)]
    kept = numpy.zeros_like(p)
    kept[order] = p[order]
    return kept / kept.sum()


@pytest.mark.thousands_of_rows
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.8, "top_p": 0.7}, {"temperature": 1.5, "top_k": 40, "top_p": 0.9}],
)
def test_draws_over_positions_follow_the_softmax(draws, settings):
    assert p_value(draws(LOGITS, DRAWS, **settings), probabilities(**settings)) > LEVEL


def test_draws_over_seeds_follow_the_softmax(backend):
    batch = SamplingBatch(SamplingParams(seed=seed) for seed in range(5000))
    tokens = sample(LOGITS.expand(5000, -1), batch, backend=backend).token_ids
    assert p_value(tokens, probabilities()) > LEVEL


@pytest.mark.thousands_of_rows
def test_a_sampler_whose_temperature_is_a_tenth_off_fails(draws):
    assert p_value(draws(LOGITS, DRAWS, temperature=1.1), probabilities()) < 1e-9


def test_a_race_with_uniform_noise_fails():
    uniform = 1 - (-noise([1] * DRAWS, torch.arange(DRAWS), 130)).exp()
    assert p_value((LOGITS.exp() * uniform).argmax(1), probabilities()) < 1e-9


def test_19_equal_logits_are_even_just_below_top_p_1(draws):
    assert p_value(draws([0.0] * 19, 5000, top_p=0.9999999), numpy.full(19, 1 / 19)) > LEVEL


@pytest.mark.thousands_of_rows
def test_5000_equal_logits_are_even_at_top_p_1(draws, backend):
    if backend == "reference":  # too slow to reach every id, so by hundreds
        tokens = numpy.array(draws([0.0] * 5000, 2000)) // 100
        assert p_value(tokens, numpy.full(50, 1 / 50)) > LEVEL
    else:
        tokens = draws([0.0] * 5000, 100_000)
        assert len(set(tokens)) == 5000
        assert p_value(tokens, numpy.full(5000, 1 / 5000)) > LEVEL


def test_5000_equal_logits_are_even_by_fifths_in_some_hundreds_of_draws(draws):
    assert p_value(numpy.array(draws([0.0] * 5000, 200)) // 1000, numpy.full(5, 1 / 5)) > LEVEL


def test_noise_is_exponential_and_uncorrelated_within_a_block():
    values = noise([7] * 4000, torch.arange(4000), 128).numpy()
    assert scipy.stats.kstest(values.flatten(), "expon").pvalue > LEVEL
    assert abs(numpy.corrcoef(values.T) - numpy.eye(128)).max() < 0.08
