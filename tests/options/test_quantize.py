"""Which of the two models is quantized, how far, and where none can be."""

import pytest
import torch

from engine import LLM, SamplingParams
from engine.modeling.architectures import graph_of
from engine.modeling.backends.cpu.formats import roundings
from tests import command, tiny
from tests.modeling.gguf_models import path

PARAMS = SamplingParams(seed=1, max_tokens=200, ignore_eos=True, temperature=2, prompt_logprobs=0)


def logprobs(llm):
    (result,) = llm.generate([list(range(5, 55))], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([x.logprob for each in result.prompt_logprobs[1:] for x in each.values()])


def test_quantize_changes_the_logprobs_a_little(target, plain):
    exact, rounded = (float(logprobs(x).sum()) for x in (plain, tiny.load(target, quantize="int8")))
    assert exact != rounded == pytest.approx(exact, rel=0.01)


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
        ({"draft": "self"}, "draft self is a quantized copy"),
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


def test_int4_keeps_8_bits_where_they_matter_most():
    graph = graph_of(tiny.model(num_hidden_layers=16).config)
    wider = {name for name, how in roundings(graph.weights, "int4").items() if how == "int8"}
    values = {f"model.layers.{n}.self_attn.v_proj.weight" for n in range(16)}
    late = {f"model.layers.{n}.mlp.down_proj.weight" for n in (14, 15)}
    assert wider == {"lm_head.weight", *values, *late}


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_int4_is_coarser_than_int8_and_changes_the_logprobs_a_little(target, plain, backend):
    int8, int4 = (
        (logprobs(tiny.load(target, quantize=each, model_backend=backend)) - logprobs(plain)).abs()
        for each in ("int8", "int4")
    )
    assert 4 * int8.mean() < int4.mean() < 1


@pytest.mark.parametrize(
    ("is_gguf", "options", "expected"),
    [
        (False, {}, torch.float32),
        (False, {"quantize": "int8"}, torch.float32),
        (False, {"quantize": "int4"}, torch.float16),
        (False, {"kv_cache_dtype": "bfloat16", "model_backend": "transformers"}, torch.bfloat16),
        (True, {}, torch.float16),
        (True, {"kv_cache_dtype": "float32"}, torch.float32),
    ],
)
def test_the_cache_has_16_bits_for_gguf_and_int4(target, is_gguf, options, expected):
    llm = tiny.load(str(path("llama")) if is_gguf else target, **options)
    assert tiny.runner_of(llm).kv_cache.memory.blocks.dtype == expected


def test_a_quantized_file_is_its_own_draft_only_in_fewer_bits():
    with pytest.warns(RuntimeWarning, match="draft self cannot pay"):
        tiny.load(file := str(path("llama")), draft="self")
    llm = tiny.load(file, draft="self", draft_quantize="int4", draft_tokens=3)
    assert tiny.ids(llm.generate([[5]], PARAMS)) == tiny.ids(
        tiny.load(file).generate([[5]], PARAMS)
    )
    assert llm.stats.accepted_tokens > 0
