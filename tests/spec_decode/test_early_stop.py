"""Under auto on a CPU, a lone draft ends where it is unsure, and runs on where it is sure."""

import math

import pytest
import torch

from engine import LLM, SamplingParams
from engine.spec_decode.early_stop import EarlyStop
from tests import tiny
from tests.host_reads import host_reads
from tests.spec_decode.clock import Machine, without_lookups

PARAMS = SamplingParams(seed=1, max_tokens=300, ignore_eos=True)


def length(stop, probabilities, accepted=0):
    """Of a draft whose tokens have these probabilities."""
    stop.begin(0.6)
    count = 0
    for probability in probabilities:
        logits, count = torch.tensor([[1 - probability, probability]]).log(), count + 1
        if stop.ends_draft(logits, torch.tensor([1])):
            break
    stop.end(accepted)
    return count


def test_uncertainties_add_up_until_the_draft_is_probably_wrong():
    assert length(EarlyStop(), [1] * 9) == 9
    assert length(EarlyStop(), [1, 0.1, 1]) == 2  # 1 * 0.55
    assert length(EarlyStop(), [0.6] * 9) == 3  # 0.8 ** 3
    assert length(EarlyStop(), [math.nan, 1]) == 1


@pytest.mark.parametrize(("is_accepted", "expected"), [(True, 9), (False, 1)])
def test_it_learns_how_much_an_uncertainty_means(is_accepted, expected):
    stop = EarlyStop()
    for _ in range(20):
        length(stop, [0.6], is_accepted)
    assert (stop.is_trusted, length(stop, [0.6] * 9)) == (is_accepted, expected)


@torch.no_grad()
def counting(starts):
    """Counts from 0 to 7 for certain, and then starts again at any of `starts`."""
    network = tiny.model(vocab_size=8, eos_token_id=None, tie_word_embeddings=False)
    for layer in network.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    network.model.embed_tokens.weight.copy_(torch.eye(8, 32))
    network.lm_head.weight.copy_(10 * torch.eye(8, 32).roll(1, 0))
    network.lm_head.weight[:, 7] = -10
    network.lm_head.weight[list(starts), 7] = 0
    return network


@pytest.fixture(scope="module")
def counters(tmp_path_factory):
    """Two models that agree but on where to start again, which neither is sure of."""
    return [tiny.save(counting(each), tmp_path_factory.mktemp("c")) for each in ((0, 5), range(8))]


def test_a_draft_that_knows_its_weak_places_beats_fixed_lengths(counters):
    target, draft = counters
    times, texts = {}, []
    for count in ("auto", 2, 3, 4, 7):
        llm = without_lookups(tiny.load(target, draft=draft, draft_tokens=count))
        machine = Machine(llm, free=30)
        texts += tiny.ids(llm.generate([[0]], PARAMS))
        times[count] = machine.now
    assert texts == texts[:1] * 5
    assert times.pop("auto") < min(times.values())


def test_beside_the_cuda_sampler_no_draft_step_is_read(counters, device):
    target, draft = counters
    llm = LLM(target, draft=draft, device=device, dtype="float32", kv_cache_tokens=64)
    machine = Machine(llm, free=30)
    with host_reads() as reads:
        llm.generate([[0]], SamplingParams(seed=1, max_tokens=40))
    assert llm.stats.accepted_tokens > 0
    assert reads == ["cpu"] * len(machine.fed)
