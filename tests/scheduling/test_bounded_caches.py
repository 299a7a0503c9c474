"""Sliding windows and recurrent state: what they hold, and that no result shows it."""

import functools
import random
from dataclasses import replace

import pytest
import torch

from engine.modeling.forward_batch import STEP_SIZES, StepSize
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from tests import families, tiny
from tests.scheduling.test_prefix_cache import ONE, computed, random_prompts, spoil_pass

TEXT = random.Random(0).choices(range(10, 259), k=1500)
FEW = replace(ONE, max_tokens=20, allowed_token_ids=[5, 6, 7], logprobs=1)
KINDS = ["gemma3", "phi3", "qwen3_5", "lfm2"]  # some windows, only windows, and both states


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder(name, **changes):
        network = families.model(name, max_position_embeddings=4096, **changes)
        return tiny.save(network, tmp_path_factory.mktemp(name))

    return folder


def exactly(results):
    return [(result.error, x.token_ids, x.logprobs) for result in results for x in result.outputs]


def pools(llm):
    return llm._engine.loop.block_manager.pools


def test_a_window_of_64_holds_a_few_blocks_however_long_the_output(saved):
    llm = tiny.load(saved("gemma3", sliding_window=64))
    llm.generate([[5]], replace(ONE, max_tokens=600))
    assert [pool.touched for pool in pools(llm)] == [600 // 16 + 1, 64 // 16 + 1]


@pytest.mark.parametrize("draft", ["none", "self", "model"])
def test_with_windows_alone_a_text_may_be_longer_than_the_cache(saved, draft):
    folder, params = saved("phi3", sliding_window=64), replace(FEW, max_tokens=150)
    draft = saved("phi3", sliding_window=30) if draft == "model" else draft
    small = tiny.load(folder, kv_cache_tokens=96, draft=draft, draft_tokens=4)
    prompts = [TEXT[:700], TEXT[:5]]
    assert exactly(small.generate(prompts, params)) == exactly(
        tiny.load(folder).generate(prompts, params)
    )


def test_a_cache_smaller_than_a_window_refuses_what_cannot_fit(saved):
    llm = tiny.load(saved("phi3", sliding_window=64), kv_cache_tokens=64, draft="ngram")
    fits, too_long = llm.generate([TEXT[:44], TEXT[:45]], FEW)
    assert fits.error is None and "kv_cache_tokens" in too_long.error


def test_the_memory_that_windows_save_goes_to_longer_texts(saved):
    def longest(**changes):
        options = EngineOptions(model=saved("gemma3", **changes), device="cpu", max_batch_size=4)
        return EngineConfig(options, 2 << 20).request_builder().capacity.cache_tokens

    assert longest(sliding_window=16) > 1.4 * longest(sliding_window=4096)


@pytest.mark.parametrize("name", ["phi3", "qwen3_5"])
def test_a_draft_with_the_targets_weights_is_always_right_however_far_behind(saved, name):
    llm = tiny.with_perfect_draft(saved(name), draft_tokens=4)
    loop, rng = llm._engine.loop, random.Random(0)
    tiny.after_each_pass(llm, lambda _: setattr(loop, "draft_tokens", rng.choice([0, 0, 1, 4])))
    llm.generate([TEXT[:900], TEXT[:400]], replace(ONE, max_tokens=60, n=2))
    assert 0 < llm.stats.accepted_tokens == llm.stats.drafted_tokens


@pytest.mark.parametrize("name", KINDS)
def test_a_repeated_prompt_and_its_samples_are_computed_once(saved, name):
    llm = tiny.load(saved(name))
    assert sum(computed(llm, [TEXT[:600]], replace(ONE, n=3))) == 600 + 2 * 8
    assert computed(llm, [TEXT[:600]]) == [8]
    assert computed(llm, [TEXT[:620]])[-1] <= 28


@pytest.mark.parametrize("name", KINDS)
def test_prompts_share_their_start_once_two_have_shown_where_they_part(saved, name):
    llm, prompts = tiny.load(saved(name)), [TEXT[:160] + [token] * 500 for token in range(3, 8)]
    calls = tiny.embedded(llm)
    results = llm.generate(prompts, FEW)
    assert llm.stats.reused_tokens == 3 * 160
    assert sum(map(len, calls)) == 5 * (660 + 19) - 3 * 160
    alone = tiny.load(saved(name), prefix_cache=False)
    assert exactly(results) == exactly(alone.generate(prompts, FEW))


@pytest.mark.parametrize("name", KINDS)
def test_a_failed_requests_state_reaches_nobody(saved, tmp_path, name):
    network = families.model(name, max_position_embeddings=4096, tie_word_embeddings=False)
    folder = tiny.save(tiny.with_nan_embedding(network, 9), tmp_path)
    llm = tiny.load(folder, max_batch_size=1, draft="ngram", draft_tokens=3)
    prompts = [TEXT[:2], TEXT[:40]]
    expected = exactly(tiny.load(folder).generate(prompts, FEW))
    for prompt in prompts:
        spoiled, sound = llm.generate([[*prompt, 9, 5], prompt], FEW)
        assert "BAD_LOGITS" in spoiled.error
        assert exactly([sound]) == [expected[prompts.index(prompt)]]


@pytest.mark.parametrize("name", KINDS)
def test_what_a_request_kept_for_others_goes_when_it_fails(saved, name):
    llm = tiny.load(saved(name))
    llm.generate([TEXT[:32] + [5] * 600], ONE)
    spoil_pass(llm, 5)  # after it has listed what it kept where it parts from the first
    assert "BAD_LOGITS" in llm.generate([TEXT[:33]], FEW)[0].error
    assert sum(computed(llm, [TEXT[:33]])) == 33


def test_sequences_take_turns_where_memory_holds_the_state_of_few(saved, monkeypatch):
    folder, prompts = saved("qwen3_5"), [[token] * 20 for token in range(3, 15)]
    expected = exactly(tiny.load(folder).generate(prompts, FEW))
    monkeypatch.setattr("engine.runtime.config.device_memory", lambda _: 300_000)
    llm, sizes = tiny.load(folder), []
    tiny.after_each_pass(llm, lambda batch: sizes.append(len(batch.chunks)))
    assert exactly(llm.generate(prompts, FEW)) == expected
    assert 1 < max(sizes) == pools(llm)[2].size < 12


def poison_what_nobody_holds(llm):
    """So that a pass that reads a block or a slot that was let go gives NaN."""
    memory = tiny.runner_of(llm).kv_cache.memory
    tensors = [memory.window_blocks] if memory.window_blocks.numel() else [memory.state.slots] * 2

    def poison(_):
        for pool, tensor in zip(pools(llm)[1:], tensors, strict=False):
            tensor[pool._free] = torch.nan

    tiny.after_each_pass(llm, poison)


@pytest.mark.parametrize("seed", range(8))
def test_random_requests_under_pressure_equal_their_runs_alone(saved, monkeypatch, seed):
    rng, folder = random.Random(seed), saved(KINDS[seed % 4])
    alone = tiny.load(folder, prefix_cache=False, max_batch_size=1)
    draft = rng.choice(["self", "ngram", folder, *map(saved, KINDS)])
    if KINDS[seed % 4] in ("qwen3_5", "lfm2") and draft in map(saved, KINDS[:2]):
        draft = "self"
    monkeypatch.setitem(STEP_SIZES, "cpu", StepSize(rng.choice([3, 9]), rng.choice([13, 99]), 50))
    llm = tiny.load(folder, draft=draft, draft_tokens=4, kv_cache_tokens=rng.choice([144, 320]))
    poison_what_nobody_holds(llm)
    for _ in range(2):
        prompts = random_prompts(rng, 7)
        params = [
            replace(FEW, n=rng.randint(1, 2), max_tokens=rng.randint(0, 30), prompt_logprobs=scored)
            for scored in rng.choices([None, None, 0], k=len(prompts))
        ]
        ours, expected = llm.generate(prompts, params), alone.generate(prompts, params)
        assert exactly(ours) == exactly(expected)
        assert [x.prompt_logprobs for x in ours] == [x.prompt_logprobs for x in expected]
        assert all(pool.is_whole for pool in pools(llm))
    assert llm.stats.accepted_tokens > 0


@pytest.mark.parametrize("name", KINDS)
def test_a_larger_cache_keeps_more_chats_for_their_next_turn(saved, name):
    llm = tiny.load(saved(name), kv_cache_tokens=4000, max_batch_size=1)
    chats = [TEXT[start : start + 100] for start in range(24)]
    llm.generate(chats, ONE)
    llm.generate([[*chat, 5, 6] for chat in chats], ONE)
    assert llm.stats.reused_tokens == 24 * 96
