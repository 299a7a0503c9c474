"""Masks, bias and penalties."""

import math

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from engine.sampling import SamplingBatch, SamplingParams, Status, sample
from engine.sampling.reference import adjust

LARGEST = torch.finfo(torch.float32).max


def greedy(**settings):
    return SamplingParams(temperature=0, **settings)


@pytest.fixture(params=[1, -1], ids=["positive", "negative"])
def zeros_among_float16(request):
    generator = torch.Generator().manual_seed(0)
    logits = request.param * torch.rand(8, 10_000, generator=generator).half()
    logits[:, 0:40:2], logits[:, 1:40:2] = 0.0, -0.0
    others = torch.randint(10_000, (8, 3000), generator=generator)
    history = torch.cat([torch.arange(20).expand(8, -1), others, others[:, :500]], 1)
    return logits, history


def test_the_repetition_penalty_applies_once_and_leaves_zero_alone(zeros_among_float16):
    logits, history = zeros_among_float16
    params = SamplingParams(repetition_penalty=1.2)
    batch = SamplingBatch([params] * 8, history[:, :2000], history[:, 2000:])
    adjusted = torch.stack([adjust(logits[row], batch, row) for row in range(8)])

    assert adjusted.equal(RepetitionPenaltyLogitsProcessor(1.2)(history, logits.float()))
    assert (adjusted[:, :40] == 0).all()
    unseen = torch.ones_like(logits, dtype=torch.bool).scatter(1, history, False)
    assert adjusted[unseen].equal(logits[unseen].float())


@pytest.mark.parametrize("temperature", [0, 0.01, 1])
def test_penalized_draws_are_those_of_the_adjusted_logits(
    backend, zeros_among_float16, temperature
):
    logits, history = zeros_among_float16
    adjusted = RepetitionPenaltyLogitsProcessor(1.2)(history, logits.float())
    settings = {"temperature": temperature, "seed": 3, "top_p": 0.9}
    penalized = SamplingBatch([SamplingParams(repetition_penalty=1.2, **settings)] * 8, history)
    unpenalized = SamplingBatch([SamplingParams(**settings)] * 8)
    for position in range(5):
        expected = sample(adjusted, unpenalized, position, backend="reference").token_ids
        assert sample(logits, penalized, position, backend=backend).token_ids.equal(expected)


def test_bias_comes_before_the_penalties_and_the_prompt_is_not_counted():
    params = SamplingParams(
        logit_bias={0: 2, 3: 5}, repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25
    )
    batch = SamplingBatch([params], [[0, 1, 1]], [[0, 0, 2, 3]])
    adjusted = adjust(torch.tensor([4, 4, -4, -math.inf, 4]), batch, 0)
    assert adjusted.tolist() == [(4 + 2) / 2 - 1.25, 4 / 2, -4 * 2 - 0.75, -math.inf, 4]


def test_a_finite_logit_stays_finite(backend):
    batch = SamplingBatch(
        [greedy(repetition_penalty=1e6), greedy(repetition_penalty=1e-6)], [[1]] * 2
    )
    out = sample(torch.tensor([[-math.inf, -3e38], [LARGEST, 3e38]]), batch, backend=backend)
    assert out.status.tolist() == [Status.OK] * 2
    assert out.token_ids.tolist() == [1, 0]  # the second row ties at the largest float


def test_a_bias_does_not_lift_a_mask(backend):
    params = greedy(banned_token_ids=[0], allowed_token_ids=[0, 1], logit_bias={0: 1e6, 2: 1e6})
    assert sample(torch.zeros(1, 3), SamplingBatch([params]), backend=backend).token_ids == 1


def test_an_id_that_is_the_only_allowed_one_and_banned_leaves_no_candidate(backend):
    batch = SamplingBatch([SamplingParams(allowed_token_ids=[2], banned_token_ids=[2])])
    out = sample(torch.zeros(1, 5), batch, backend=backend)
    assert (out.token_ids, out.status) == (0, Status.NO_CANDIDATE)


def test_end_and_stop_tokens_are_masked_until_min_tokens_are_out(backend):
    held = greedy(min_tokens=2, stop_token_ids=[1])
    ordinary = greedy(min_tokens=2, stop_token_ids=[1], ignore_eos=True)
    batch = SamplingBatch([held, held, ordinary], None, [[3], [3, 3], []], end_token_ids=[0])
    logits = torch.tensor([[4.0, 3, 2, 1]] * 3)
    assert sample(logits, batch, 50, backend=backend).token_ids.tolist() == [2, 0, 0]
    batch.append([3, 3, 3])
    assert sample(logits, batch, 0, backend=backend).token_ids.tolist() == [0, 0, 0]


@pytest.mark.parametrize("token", [0, 31, 32, 63, 64, 69])
def test_a_bitmask_allows_the_ids_whose_bits_are_set(backend, token):
    bitmask = torch.zeros(1, 3, dtype=torch.int64)
    bitmask[0, token // 32] = 1 << token % 32
    bitmask[0, 2] |= 1 << 6  # past the vocabulary
    batch = SamplingBatch([SamplingParams()])
    out = sample(torch.zeros(1, 70), batch, bitmask=bitmask.int(), backend=backend)
    assert out.token_ids == token


def test_append_grows_the_history_that_penalties_see(backend):
    batch, logits, tokens = SamplingBatch([greedy(frequency_penalty=1)]), [[3, 2.5, 0.2]], []
    for _ in range(200):  # past the history's first capacity
        out = sample(torch.tensor(logits), batch, backend=backend)
        batch.append(out.token_ids)
        tokens += out.token_ids.tolist()
    assert tokens == [0, 1, 0, 1] + [0, 1, 2] * 65 + [0]
