"""Which of the two models is in 8 bits, and where none can be."""

import pytest

from engine import LLM, SamplingParams
from tests import command, tiny

PARAMS = SamplingParams(seed=1, max_tokens=200, ignore_eos=True, temperature=2, prompt_logprobs=0)


def score(llm):
    (result,) = llm.generate([list(range(5, 55))], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return sum(entry.logprob for each in result.prompt_logprobs[1:] for entry in each.values())


def test_quantize_changes_the_logprobs_a_little(target, plain):
    rounded = score(tiny.load(target, quantize="int8"))
    assert score(plain) != rounded == pytest.approx(score(plain), rel=0.01)


@pytest.mark.parametrize(
    ("options", "is_perfect"),
    [
        ({}, False),
        ({"draft_quantize": "int8"}, False),
        ({"draft_quantize": "none"}, True),
        ({"quantize": "int8"}, True),
        ({"quantize": "int8", "draft_quantize": "none"}, False),
    ],
)
def test_a_model_as_its_own_draft_is_perfect_only_at_equal_precision(target, options, is_perfect):
    llm = tiny.load(target, draft=target, draft_tokens=4, **options)
    llm.generate([[5], [6]], PARAMS)
    assert (llm.stats.accepted_tokens == llm.stats.drafted_tokens) == is_perfect


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ({"device": "cpu", "model_backend": "reference"}, "model_backend is reference"),
        pytest.param({"device": "cuda"}, "device is cuda", marks=pytest.mark.gpu),
    ],
)
def test_int8_is_refused_where_it_cannot_run_unless_nobody_asked(target, draft, where, cause):
    for options, problem in [
        ({"quantize": "int8"}, "cannot quantize model"),
        ({"draft": draft, "draft_quantize": "int8"}, "cannot quantize draft"),
        ({"draft": "self"}, "draft self is an 8-bit copy"),
    ]:
        with pytest.raises(ValueError, match=f"{problem}.*{cause}"):
            LLM(target, **where, **options)
    llm = LLM(target, draft=draft, draft_tokens=2, kv_cache_tokens=256, **where)
    assert llm.generate([[5]], PARAMS)[0].outputs[0].accepted_tokens > 0


def test_the_summary_says_when_the_model_is_in_8_bits(capfd, target):
    for value in ("none", "int8"):
        run = command.run(capfd, "--model", target, "--quantize", value, "--prompt", "Hi")
        assert (run.status, "int8" in run.err) == (0, value == "int8")


def test_int8_keeps_gpt2s_distribution_although_its_last_norm_has_huge_gains(gpt2):
    text = "The river rises in the hills, and for most of its length it flows to the north. " * 2
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    exact, rounded = (
        [entry.logprob for each in result.prompt_logprobs[1:] for entry in each.values()]
        for llm in (gpt2, tiny.load(tiny.GPT2, quantize="int8"))
        for result in llm.generate(text, params)
    )
    errors = [abs(a - b) for a, b in zip(exact, rounded, strict=True)]
    assert sum(errors) / len(errors) < 0.07
