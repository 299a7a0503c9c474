import math

import pytest
import scipy

from engine import SamplingParams
from tests import tiny

LOGITS = [2.0, -9.0, 1.0, 3.0, 1.0, 1.0, 0.0, -math.inf]


@pytest.fixture(scope="module")
def eight_tokens(tmp_path_factory):
    return tiny.load(tiny.save(tiny.constant(LOGITS), tmp_path_factory.mktemp("constant")))


def test_each_request_of_a_batch_gets_the_logprobs_that_it_asked_for(eight_tokens):
    params = [
        SamplingParams(logprobs=count, allowed_token_ids=[token], max_tokens=1)
        for count, token in [(None, 5), (0, 5), (3, 5), (3, 0), (1000, 5)]
    ]
    outputs = [result.outputs[0] for result in eight_tokens.generate([[0]] * 5, params)]
    assert outputs[0].logprobs is None
    ranks = [[(token, e.rank) for token, e in each.logprobs[0].items()] for each in outputs[1:]]
    assert ranks[:3] == [[(5, 5)], [(5, 5), (3, 1), (0, 2), (2, 3)], [(0, 2), (3, 1), (2, 3)]]
    assert len(ranks[3]) == 8


def test_logprobs_come_before_masks_penalties_and_temperature(eight_tokens):
    params = SamplingParams(
        logprobs=8, temperature=0.3, banned_token_ids=[3], repetition_penalty=2, max_tokens=1
    )
    position = eight_tokens.generate([[0]], params)[0].outputs[0].logprobs[0]
    values = [position[token].logprob for token in range(8)]
    assert values == pytest.approx(scipy.special.log_softmax(LOGITS), abs=1e-6)


def test_no_tokens_only_scores_and_may_fill_the_context(target):
    llm = tiny.load(target, max_model_len=32)
    result = llm.generate([[5] * 32], SamplingParams(max_tokens=0, prompt_logprobs=0))[0]
    assert tiny.essence([result]) == [(None, "", [], "length", None)]
    assert result.prompt_logprobs[0] is None
    assert [list(position) for position in result.prompt_logprobs[1:]] == [[5]] * 31


def test_a_logprob_names_its_token(llm):
    result = llm.generate("Hi", SamplingParams(max_tokens=0, prompt_logprobs=0, n=2))[0]
    entries = [entry for position in result.prompt_logprobs[1:] for entry in position.values()]
    assert [entry.decoded_token for entry in entries] == ["H", "i"]
    assert llm.generate("Hi", SamplingParams(max_tokens=1))[0].prompt_logprobs is None


def test_scoring_a_prompt_that_turns_to_nan_fails_with_the_cause(tmp_path):
    llm = tiny.load(tiny.save(tiny.with_nan_embedding(tiny.model(), 9), tmp_path))
    result = llm.generate([[5, 6, 9, 7]], SamplingParams(max_tokens=0, prompt_logprobs=0))[0]
    assert "BAD_LOGITS" in result.error
    assert len(result.prompt_logprobs) == 3
