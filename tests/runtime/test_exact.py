"""Batch invariance: on `cpu`, logits and logprobs have the same bits however they were computed."""

import functools
import random

import pytest
import torch

from engine import LLM, SamplingParams
from engine.modeling.forward_batch import STEP_SIZES, StepSize
from tests import families, tiny
from tests.exact import threads

SIZES = {"hidden_size": 72, "intermediate_size": 150, "head_dim": 18}  # no whole vectors
MODELS = {
    "llama": (torch.bfloat16, {"tie_word_embeddings": True}, {}),
    "mistral": (torch.float16, {"sliding_window": 21}, {"quantize": "int4"}),
    "qwen2": (torch.float32, {}, {"kv_cache_dtype": "bfloat16"}),
    "qwen3": (torch.bfloat16, {}, {"quantize": "int8"}),
    "gpt2": (torch.float32, {"tie_word_embeddings": False}, {}),
}
NEWER = {name: (torch.bfloat16, {}, {}) for name in families.FAMILIES}
NEWER["qwen3_5_moe"] = (torch.float32, {}, {"quantize": "int8"})
USUAL = ["llama", "mistral", "qwen3", "gpt2", "gemma4", "gpt_oss", "qwen3_5", "qwen3_5_moe", "lfm2"]
OTHERS = [name for name in MODELS | NEWER if name not in USUAL]
SHARED = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=530)
PROMPTS = [[7], SHARED[:40], [*SHARED[:50], 5, 6], [8, 9] * 12, SHARED]
# So few ids are allowed that every kind of draft is right at times.
PARAMS = [
    SamplingParams(seed=seed, max_tokens=24, logprobs=20, allowed_token_ids=[7, 8, 9])
    for seed in range(len(PROMPTS))
]


class Subject:
    """A model, and what it gives for each prompt alone."""

    def __init__(self, family, folder):
        dtype, changes, options = (MODELS | NEWER)[family]
        is_newer = family in NEWER
        model = families.model(family) if is_newer else tiny.model(family, **SIZES | changes)
        model = tiny.blurred(model).to(dtype)
        self.load = functools.partial(tiny.load, tiny.save(model, folder / "target"), **options)
        self.draft = tiny.save(tiny.blurred(model, 0.05), folder / "draft")
        self.alone = self.load(prefix_cache=False, max_batch_size=1)
        assert self.alone.stats.model_backend == "cpu"
        with threads(1):
            self.expected = numbers(self.alone.generate(PROMPTS, PARAMS))

    def check(self, **options):
        llm = self.load(**{"prefix_cache": False} | options)
        assert numbers(llm.generate(PROMPTS, PARAMS)) == self.expected
        return llm


@pytest.fixture(
    scope="module",
    params=[*USUAL, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OTHERS)],
)
def subject(request, tmp_path_factory):
    return Subject(request.param, tmp_path_factory.mktemp(request.param))


def spelled(positions):
    return [{token: each.logprob.hex() for token, each in at.items()} for at in positions]


def numbers(results):
    assert not any(result.error for result in results)
    return [(each.outputs[0].token_ids, spelled(each.outputs[0].logprobs)) for each in results]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_in_a_batch_with_any_thread_count(subject, count):
    with threads(count):
        subject.check()


@pytest.mark.filterwarnings("ignore:draft self cannot pay")
@pytest.mark.parametrize("draft", ["model", "ngram", "self"])
def test_with_any_draft(subject, draft):
    llm = subject.check(draft=subject.draft if draft == "model" else draft, draft_tokens=5)
    assert 0 < llm.stats.accepted_tokens <= llm.stats.drafted_tokens


def test_in_other_chunks(subject, monkeypatch):
    monkeypatch.setitem(STEP_SIZES, "cpu", StepSize(64, 7, 7))
    llm = subject.load(prefix_cache=False)
    passes = tiny.embedded(llm)
    assert numbers(llm.generate(PROMPTS, PARAMS)) == subject.expected
    assert max(map(len, passes)) < 7 + len(PROMPTS)


def test_after_preemption(subject):
    llm = subject.load(prefix_cache=False, kv_cache_tokens=96)
    passes = tiny.embedded(llm)
    order = [1, 2, 3, 0, 0, 0, 0, 0]  # short ones, or windows alone would never outgrow the cache
    prompts, params, expected = ([x[n] for n in order] for x in (PROMPTS, PARAMS, subject.expected))
    assert numbers(llm.generate(prompts, params)) == expected
    assert sum(map(len, passes)) > sum(len(prompt) + 23 for prompt in prompts)


def test_after_a_prefix_hit(subject):
    llm = subject.check(prefix_cache=True, draft=subject.draft, draft_tokens=2)
    assert numbers(llm.generate(PROMPTS, PARAMS)) == subject.expected
    assert llm.stats.reused_tokens > 528


def test_a_text_scored_as_a_prompt_has_the_logprobs_it_was_drawn_with(subject):
    token_ids, logprobs = subject.expected[2]
    params = SamplingParams(max_tokens=0, prompt_logprobs=20)
    (result,) = subject.alone.generate([PROMPTS[2] + token_ids], params)
    assert spelled(result.prompt_logprobs[-len(token_ids) :]) == logprobs


def logits_by_text(llm, prompts, params):
    """The logits after each text that a pass gave any for, drafted ones included."""
    runner, found, texts = tiny.runner_of(llm), {}, {}
    network = runner.model

    def watched(batch, cache):
        logits = network(batch, cache)
        ids, rows = batch.token_ids.tolist(), iter(logits)
        for chunk, first in zip(batch.chunks, batch.query_starts.tolist(), strict=False):
            text = texts.setdefault(chunk.blocks[0], [])
            text[chunk.start :] = ids[first : first + chunk.end - chunk.start]
            for end in range(chunk.end - chunk.sampled, chunk.end):
                found[tuple(text[: end + 1])] = next(rows).view(torch.int32)
        return logits

    runner.model = watched
    return numbers(llm.generate(prompts, params)), found


def test_distilgpt2_gives_the_same_logits_alone_and_in_a_drafted_batch():
    prompts = ["Once upon a time", "1, 2, 3, 1, 2, 3, 1, 2,", "The"]
    params = SamplingParams(seed=3, max_tokens=6, temperature=0.5, logprobs=2, ignore_eos=True)
    options = {"device": "cpu", "prefix_cache": False}
    with threads(1):
        llm = LLM(tiny.DISTILGPT2, draft="none", max_batch_size=1, **options)
        expected, alone = logits_by_text(llm, prompts, params)
    with threads(3):
        llm = LLM(tiny.DISTILGPT2, draft="ngram", draft_tokens=3, **options)
        ours, together = logits_by_text(llm, prompts, params)
    assert llm.stats.drafted_tokens and len(alone) == 18
    assert ours == expected
    assert all(together[text].equal(logits) for text, logits in alone.items())
