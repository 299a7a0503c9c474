"""With any draft, a result is that of the same request with none."""

import itertools
import math

import pytest
import torch

from engine import SamplingParams
from tests import tiny

PROMPTS = [[5, 6, 7], [40] * 20, [100]]
FORTY = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)


@pytest.fixture(scope="module")
def perfect(target):
    return tiny.with_perfect_draft(target, draft_tokens=4)


def assert_as_plain(llm, plain, params=FORTY, prompts=PROMPTS):
    """Returns how many tokens were drafted, and how many accepted."""
    results, expected = llm.generate(prompts, params), plain.generate(prompts, params)
    assert tiny.essence(results) == tiny.essence(expected)
    outputs = [result.outputs[0] for result in results]
    for output, result in zip(outputs, expected, strict=True):
        pairs = zip(output.logprobs or [], result.outputs[0].logprobs or [], strict=True)
        for ours, theirs in pairs:
            assert list(ours) == list(theirs)
            assert all(abs(ours[token].logprob - theirs[token].logprob) < 1e-4 for token in ours)
    return sum(o.drafted_tokens for o in outputs), sum(o.accepted_tokens for o in outputs)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
        {"repetition_penalty": 1.5, "allowed_token_ids": range(5, 15)},
        {"frequency_penalty": 0.7, "presence_penalty": -1, "allowed_token_ids": range(5, 15)},
        {"logit_bias": {tiny.END: 9}, "min_tokens": 7, "banned_token_ids": range(100, 200)},
        {"n": 3, "logprobs": 2, "prompt_logprobs": 1},
    ],
)
def test_every_sampling_option_works_with_a_draft(drafting, perfect, plain, settings):
    params = SamplingParams(seed=2, max_tokens=30, **settings)
    drafted, accepted = assert_as_plain(drafting, plain, params)
    assert 0 < accepted < drafted
    drafted, accepted = assert_as_plain(perfect, plain, params)
    assert 0 < accepted == drafted


@pytest.mark.parametrize("draft_logits", [[3, 2.5, 0.2], [0, 0, 9], [9, 0, 0]])
def test_each_verified_row_is_penalized_for_the_drafted_tokens_before_it(tmp_path, draft_logits):
    target = tiny.save(tiny.constant([3, 2.5, 0.2], eos_token_id=None), tmp_path / "target")
    llm = tiny.load(
        target, draft_tokens=4, draft=tiny.save(tiny.constant(draft_logits), tmp_path / "draft")
    )
    params = SamplingParams(temperature=0, frequency_penalty=1, max_tokens=8)
    assert tiny.ids(llm.generate([[0]], params)) == [[0, 1, 0, 1, 0, 1, 2, 0]]


@pytest.mark.parametrize("place", range(1, 8))
def test_a_stop_inside_an_accepted_run_ends_the_text_where_plain_does(perfect, plain, place):
    letters = plain.tokenizer.encode("abcdefghijklmnop")[1:]
    base = {"seed": 4, "logprobs": 1, "allowed_token_ids": [tiny.END, *letters], "temperature": 3}
    free = plain.generate("Hi", SamplingParams(min_tokens=128, **base))[0].outputs[0]
    for ending in [
        {"max_tokens": place, "min_tokens": place},
        {"stop": free.text[place - 1 : place + 1], "min_tokens": place},
        {"stop_token_ids": [free.token_ids[place]], "ignore_eos": True},
        {"logit_bias": {tiny.END: 100}, "min_tokens": place},
    ]:
        drafted, accepted = assert_as_plain(
            perfect, plain, SamplingParams(**base, **ending), ["Hi"]
        )
        assert accepted == drafted


@pytest.mark.parametrize("logit", [50, math.nan], ids=["end token", "NaN"])
def test_a_draft_that_always_ends_or_emits_nan_changes_nothing(plain, target, tmp_path, logit):
    logits = torch.zeros(tiny.VOCAB_SIZE).index_fill(0, torch.tensor(tiny.END), logit)
    llm = tiny.load(target, draft_tokens=4, draft=tiny.save(tiny.constant(logits), tmp_path))
    drafted, _ = assert_as_plain(llm, plain, SamplingParams(seed=1, max_tokens=20))
    assert (drafted > 0) == (logit == 50)
    assert llm.stats.illegal_ids == 0


def test_a_rejected_token_with_a_nan_embedding_spoils_nothing(tmp_path):
    target = tiny.save(tiny.with_nan_embedding(tiny.model(), 9), tmp_path / "target")
    logits = torch.zeros(tiny.VOCAB_SIZE).index_fill(0, torch.tensor(9), 1000)
    llm = tiny.load(
        target, draft_tokens=4, draft=tiny.save(tiny.constant(logits), tmp_path / "draft")
    )
    calls = tiny.embedded(llm)
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logit_bias={9: -100})
    assert_as_plain(llm, tiny.load(target), params)
    assert all(9 in call for call in calls[:-1])
    assert llm.stats.generated_tokens == 60


def test_a_perfect_draft_is_always_accepted_while_the_length_changes(plain, target):
    llm = tiny.with_perfect_draft(target, draft_tokens=3)
    loop, lengths = llm._engine.loop, itertools.cycle([0, 3, 3])
    tiny.after_each_pass(llm, lambda _: setattr(loop, "draft_tokens", next(lengths)))
    calls = tiny.embedded(llm)
    drafted, accepted = assert_as_plain(llm, plain, prompts=PROMPTS[:1])
    assert list(map(len, calls[:4])) == [3 + 3, 1, 1 + 3, 1 + 3]
    assert 0 < accepted == drafted


def test_a_perfect_draft_is_always_accepted_after_preemption(plain, target):
    llm = tiny.with_perfect_draft(target, draft_tokens=4, kv_cache_tokens=80)
    calls = tiny.embedded(llm)
    drafted, accepted = assert_as_plain(llm, plain)
    assert sum(map(len, calls)) > sum(len(prompt) + 39 for prompt in PROMPTS)
    assert 0 < accepted == drafted


def test_a_perfect_draft_catches_up_on_a_long_prompt_in_chunks(plain, target):
    llm = tiny.with_perfect_draft(target, draft_tokens=4)
    calls = tiny.embedded(llm, "draft")
    drafted, accepted = assert_as_plain(llm, plain, prompts=[list(range(3, 203)) * 4])
    assert list(map(len, calls[:3])) == [512, 272, 16]
    assert 0 < accepted == drafted


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize("widths", [(264, 320), (320, 264)])
def test_heads_may_be_padded_to_different_widths(tmp_path, widths, has_tokenizer):
    tokenizer = tiny.byte_tokenizer() if has_tokenizer else None
    target, draft = (
        tiny.save(tiny.model(vocab_size=width), tmp_path / str(width), tokenizer)
        for width in widths
    )
    size = tiny.VOCAB_SIZE if has_tokenizer else widths[0]
    params = SamplingParams(seed=1, temperature=3, max_tokens=40, logit_bias={size - 1: 9})
    llm = tiny.load(target, draft_tokens=4, draft=draft)
    assert assert_as_plain(llm, tiny.load(target), params)[0] > 0
    assert max(map(max, tiny.ids(llm.generate(PROMPTS, params)))) == size - 1


def test_different_tokenizers_are_refused_at_load(target, tmp_path):
    draft = tiny.save(tiny.model(vocab_size=264), tmp_path, tiny.sentencepiece_tokenizer())
    with pytest.raises(ValueError, match="different tokenizers"):
        tiny.load(target, draft_tokens=4, draft=draft)


def test_drafting_stops_at_the_end_of_either_context(tmp_path):
    # GPT-2 looks positions up in a table, so one too many would raise.
    target, draft = (
        tiny.save(tiny.model("gpt2", max_position_embeddings=limit), tmp_path / str(limit))
        for limit in (48, 24)
    )
    prompts = [[5] * length for length in (3, 22, 24, 25, 46)]
    for llm in (
        tiny.load(target, draft_tokens=4, draft=draft),
        tiny.with_perfect_draft(target, draft_tokens=4),
    ):
        assert assert_as_plain(llm, tiny.load(target), prompts=prompts)[0] > 0


def test_a_sliding_window_survives_a_poor_draft(tmp_path, draft):
    target = tiny.save(tiny.blurred(tiny.model("mistral", sliding_window=8), 0.2), tmp_path)
    drafted, accepted = assert_as_plain(
        tiny.load(target, draft_tokens=4, draft=draft), tiny.load(target)
    )
    assert accepted < drafted / 2
