"""Each kind of draft, at a fixed length and under auto, gives plain results to the last bit."""

import itertools
from dataclasses import replace

import pytest

from engine import SamplingParams
from tests import tiny
from tests.spec_decode.clock import Machine

# With few tokens to choose from, the text repeats itself, so that ngram has something to copy.
PROMPTS = [[5, 6, 7], [8, 5] * 20, [100]]
NARROW = SamplingParams(seed=1, max_tokens=40, logprobs=1, allowed_token_ids=range(5, 9))


@pytest.fixture(
    params=[*itertools.product(["model", "self"], [4, "auto"]), ("ngram", 4), ("auto", "auto")],
    ids=str,
)
def load(request):
    """A draft model is the target's own folder, in 8 bits."""
    kind, length = request.param

    def loaded(folder, **options):
        llm = tiny.load(
            folder, draft=folder if kind == "model" else kind, draft_tokens=length, **options
        )
        Machine(llm, free=1000, share=0.05)
        return llm

    return loaded


def observed(results):
    logprobs = [(each.prompt_logprobs, [one.logprobs for one in each.outputs]) for each in results]
    return tiny.essence(results), logprobs


def assert_as_plain(llm, plain, params=NARROW, prompts=PROMPTS):
    assert observed(llm.generate(prompts, params)) == observed(plain.generate(prompts, params))


def test_sampling_options(load, target, plain):
    llm = load(target)
    for settings in [
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 3, "top_p": 0.9, "min_p": 0.05},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -1},
        {"n": 3, "prompt_logprobs": 1},
    ]:
        assert_as_plain(llm, plain, replace(NARROW, **settings))
    assert llm.stats.accepted_tokens > 0 < llm.stats.reused_tokens


def test_penalties_see_the_drafted_tokens(load, tmp_path):
    llm = load(tiny.save(tiny.constant([3, 2.5, 0.2], eos_token_id=None), tmp_path))
    params = SamplingParams(temperature=0, frequency_penalty=1, max_tokens=8)
    assert tiny.ids(llm.generate([[0]] * 2, params)) == [[0, 1, 0, 1, 0, 1, 2, 0]] * 2
    assert llm.stats.drafted_tokens > 0


def test_an_ending_inside_an_accepted_run(load, target, plain):
    llm, (letter,) = load(target), plain.tokenizer.encode("a", add_special_tokens=False)
    for place in range(5, 12):
        ending = {"logit_bias": {tiny.END: 100}, "allowed_token_ids": [letter, tiny.END]}
        for settings in [
            {"max_tokens": place},
            {"stop": "a" * place},
            {"stop": "a", "min_tokens": place},
            {"min_tokens": place, **ending},
        ]:
            params = replace(NARROW, **{"allowed_token_ids": [letter]} | settings)
            assert_as_plain(llm, plain, params, ["aaaa"])
    assert llm.stats.accepted_tokens > llm.stats.generated_tokens / 2


def test_the_end_of_the_context(load, tmp_path):
    folder = tiny.save(tiny.model("gpt2", max_position_embeddings=48), tmp_path)
    llm, prompts = load(folder), [[5] * length for length in (10, 30, 45, 46, 47, 48)]
    assert_as_plain(llm, tiny.load(folder), prompts=prompts)
    assert llm.stats.drafted_tokens > 0


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_sliding_window_in_a_defined_model_and_in_another(load, tmp_path, family):
    folder = tiny.save(tiny.model(family, sliding_window=8), tmp_path)
    llm, plain = load(folder), tiny.load(folder)
    assert tiny.ids(llm.generate(PROMPTS, NARROW)) == tiny.ids(plain.generate(PROMPTS, NARROW))
    assert llm.stats.accepted_tokens > 0


def test_preemption_and_a_paused_stream(load, target, plain):
    llm = load(target, kv_cache_tokens=96)
    stream = llm.stream(PROMPTS[1], NARROW)
    start = next(stream)
    assert_as_plain(llm, plain)
    assert start + "".join(stream) == plain.generate(PROMPTS[1], NARROW)[0].outputs[0].text
    assert llm.stats.accepted_tokens > 0


def test_a_neighbour_whose_cache_holds_nan(load, plain, tmp_path):
    llm = load(tiny.save(tiny.with_nan_embedding(tiny.model(), 9), tmp_path), kv_cache_tokens=160)
    expected = tiny.ids(plain.generate(PROMPTS, NARROW))
    spoiled, *others = llm.generate([[9] + [5] * 60, *PROMPTS], NARROW)
    assert "BAD_LOGITS" in spoiled.error
    assert tiny.ids(others) == tiny.ids(llm.generate(PROMPTS, NARROW)) == expected
    assert llm.stats.accepted_tokens > 0
