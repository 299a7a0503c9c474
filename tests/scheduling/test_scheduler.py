"""Batching, chunks, preemption and interruptions never change a result."""

import random

import pytest

from engine import SamplingParams
from tests import tiny

PROMPTS = [[5 + row] * 10 for row in range(4)]
FORTY = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)


def blocks_held(llm):
    return llm._engine.loop.block_manager.held_tokens // 16


def test_a_cache_with_room_for_two_of_four_requests_preempts_and_changes_nothing(plain, target):
    small = tiny.load(target, kv_cache_tokens=100)
    calls = tiny.embedded(small)
    assert tiny.essence(small.generate(PROMPTS, FORTY)) == tiny.essence(
        plain.generate(PROMPTS, FORTY)
    )
    assert sum(map(len, calls)) > 4 * 49  # some tokens were fed twice
    assert blocks_held(small) == 0


def test_a_request_that_can_never_fit_fails_alone_and_is_never_run(plain, target, draft):
    small = tiny.load(target, draft_tokens=4, draft=draft, kv_cache_tokens=50)
    calls = tiny.embedded(small)
    fits, too_large = small.generate([PROMPTS[0], [200] * 11], FORTY)
    assert "kv_cache_tokens" in too_large.error
    assert tiny.essence([fits]) == tiny.essence(plain.generate(PROMPTS[:1], FORTY))
    assert all(call.count(200) < 11 for call in calls)


def test_a_waiting_request_joins_as_soon_as_another_ends(target):
    llm = tiny.load(target, max_batch_size=2)
    calls = tiny.embedded(llm)
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (2, 5, 2)]
    llm.generate(PROMPTS[:3], params)
    assert list(map(len, calls)) == [10 + 10, 1 + 1, 1 + 10, 1 + 1, 1]


def test_a_long_prompt_is_fed_in_chunks_while_others_decode(target):
    llm = tiny.load(target)
    calls = tiny.embedded(llm)
    llm.generate([[5], [6] * 1000], SamplingParams(max_tokens=3, ignore_eos=True))
    assert list(map(len, calls)) == [512, 1 + 1000 - (512 - 1), 2, 1]


@pytest.mark.parametrize("seed", range(4))
def test_random_requests_under_pressure_equal_their_runs_alone(plain, target, draft, seed):
    rng = random.Random(seed)
    prompts = [rng.choices(range(3, 259), k=rng.choice([1, 15, 16, 40, 600])) for _ in range(12)]
    params = [
        SamplingParams(
            seed=rng.getrandbits(64),
            n=rng.choice([1, 2]),
            max_tokens=rng.choice([0, 1, 17, 60]),
            top_p=rng.choice([1, 0.8]),
            repetition_penalty=rng.choice([1, 1.3]),
            prompt_logprobs=rng.choice([None, 0]),
        )
        for _ in prompts
    ]
    llm = tiny.load(
        target,
        draft_tokens=4,
        draft=draft if seed % 2 else None,
        kv_cache_tokens=660,
        max_batch_size=3 + 3 * seed,
    )
    for prompt, own, result in zip(prompts, params, llm.generate(prompts, params), strict=True):
        alone = plain.generate([prompt], own)
        assert tiny.essence([result]) == tiny.essence(alone)
        if own.prompt_logprobs is not None:
            assert [list(each) for each in result.prompt_logprobs[1:]] == [[t] for t in prompt[1:]]
    assert blocks_held(llm) == 0


def test_settings_do_not_outlive_their_request(plain, target, draft):
    used = tiny.load(target, draft_tokens=4, draft=draft)
    used.generate(PROMPTS, SamplingParams(logit_bias={9: 100}, ignore_eos=True, max_tokens=20))
    assert tiny.ids(used.generate(PROMPTS, FORTY)) == tiny.ids(plain.generate(PROMPTS, FORTY))


def test_a_paused_stream_yields_its_cache_and_can_still_be_finished(plain, target, draft):
    llm = tiny.load(target, draft_tokens=4, draft=draft, kv_cache_tokens=50)
    stream = llm.stream(PROMPTS[0], FORTY)
    start = next(stream)
    assert tiny.ids(llm.generate(PROMPTS, FORTY)) == tiny.ids(plain.generate(PROMPTS, FORTY))
    assert start + "".join(stream) == plain.generate(PROMPTS[:1], FORTY)[0].outputs[0].text


def test_a_dropped_stream_returns_its_blocks(llm):
    stream = llm.stream("Hi", FORTY)
    next(stream)
    assert blocks_held(llm) > 0
    del stream
    assert blocks_held(llm) == 0


def test_ctrl_c_inside_a_step_leaves_the_engine_as_new(plain, target, draft):
    llm = tiny.load(target, draft_tokens=4, draft=draft, kv_cache_tokens=100)
    calls = tiny.embedded(llm)

    def interrupt(*_):
        if len(calls) == 5:
            raise KeyboardInterrupt

    tiny.after_each_pass(llm, interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, FORTY)
    assert blocks_held(llm) == 0
    assert tiny.ids(llm.generate(PROMPTS, FORTY)) == tiny.ids(plain.generate(PROMPTS, FORTY))


def test_a_request_beside_or_after_one_whose_cache_holds_nan_is_unharmed(plain, draft, tmp_path):
    folder = tiny.save(tiny.with_nan_embedding(tiny.model(), 9), tmp_path)
    llm = tiny.load(folder, draft_tokens=4, draft=draft, kv_cache_tokens=128)
    params = SamplingParams(seed=1, max_tokens=20, banned_token_ids=[9])
    expected = tiny.ids(plain.generate(PROMPTS[:2], params))

    before, spoiled, after = llm.generate([PROMPTS[0], [9] + [5] * 60, PROMPTS[1]], params)
    assert "BAD_LOGITS" in spoiled.error
    assert spoiled.outputs[0].finish_reason == "error"
    assert tiny.ids([before, after]) == expected
    llm.generate([[9] * 100], params)
    assert tiny.ids(llm.generate(PROMPTS[:2], params)) == expected


def test_a_block_that_was_lost_beside_a_paused_stream_costs_no_request(target, plain):
    llm = tiny.load(target, kv_cache_tokens=64)
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    paused = llm.stream([5], params)
    next(paused)
    llm._engine.loop.block_manager.pool.take()  # as when Ctrl-C comes before a table has it
    assert tiny.ids(llm.generate([[6]], params)) == tiny.ids(plain.generate([[6]], params))
