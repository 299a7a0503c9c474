"""What prompts share is computed once, and no result shows it."""

import random
import sys
from dataclasses import replace

import pytest
import torch

from engine import SamplingParams
from engine.scheduling import block_manager, block_pool, block_table, bounded_caches, prefix_cache
from tests import families, tiny

SHARED = list(range(10, 58))  # three blocks
ONE = SamplingParams(seed=1, max_tokens=1, ignore_eos=True)
TWENTY = replace(ONE, max_tokens=20)


@pytest.fixture(scope="module")
def uncached(target):
    return tiny.load(target, prefix_cache=False)


def computed(llm, prompts, params=ONE):
    """The tokens of each of the target's passes."""
    calls = tiny.embedded(llm)
    llm.generate(prompts, params)
    return list(map(len, calls))


def test_a_later_call_computes_only_what_follows_the_whole_blocks_it_shares(target, uncached):
    llm = tiny.load(target)
    assert computed(llm, [[*SHARED, 5, 6]]) == [50]
    assert computed(llm, [[*SHARED, 5, 7]]) == [2]
    assert computed(llm, [[*SHARED[:40], 5]]) == [9]
    assert computed(llm, [SHARED]) == [16]  # the last token gives the logits
    assert llm.stats.reused_tokens == 48 + 32 + 32
    assert computed(uncached, [SHARED]) == computed(uncached, [SHARED]) == [48]


def test_a_block_is_found_only_after_the_same_text(target):
    llm = tiny.load(target)
    llm.generate([[5] * 16 + [6] * 17, [7] * 16 + [8] * 17], ONE)
    assert computed(llm, [[5] * 16 + [8] * 17]) == [17]
    assert computed(llm, [[6] * 17]) == [17]


def test_an_answer_is_cached_for_the_next_turn(target):
    llm = tiny.load(target)
    (answer,) = tiny.ids(llm.generate([SHARED], TWENTY))
    assert computed(llm, [SHARED + answer]) == [4]


def test_prompts_that_arrive_together_share_their_start_and_hold_up_no_other(target):
    prompts = [[*SHARED, 5], [*SHARED, 6, 6], [*SHARED, 7], [9] * 5]
    assert computed(tiny.load(target), prompts) == [49 + 5, 2 + 1]


def test_the_samples_of_a_long_prompt_compute_it_once_in_either_model(target):
    llm = tiny.with_perfect_draft(target, draft_tokens=2)
    drafts = tiny.embedded(llm, "draft")
    params = replace(ONE, n=4, max_tokens=3)
    assert computed(llm, [SHARED * 13 + [5]], params) == [512, 113 + 2, 3 * (1 + 2)]
    assert sum(map(len, drafts)) == 624 + 4 * 2
    assert llm.stats.accepted_tokens == 4 * 2


def test_a_draft_fills_its_half_of_blocks_that_were_cached_without_it(target):
    llm = tiny.with_perfect_draft(target, draft_tokens=2)
    llm.generate([[*SHARED, 5]], ONE)  # too short for a draft
    drafts = tiny.embedded(llm, "draft")
    llm.generate([[*SHARED, 6], [*SHARED, 7]], TWENTY)
    assert list(map(len, drafts[:2])) == [48, 2]
    assert 0 < llm.stats.accepted_tokens == llm.stats.drafted_tokens


def test_a_cached_prompt_still_gets_all_its_logprobs(target, uncached):
    llm, params = tiny.load(target), replace(ONE, prompt_logprobs=0, n=2)
    (expected,) = uncached.generate([SHARED], params)
    for result in llm.generate([SHARED, SHARED], params) + llm.generate([SHARED], params):
        pairs = zip(SHARED, result.prompt_logprobs, expected.prompt_logprobs, strict=True)
        for token, ours, theirs in list(pairs)[1:]:
            assert ours[token].logprob == pytest.approx(theirs[token].logprob, abs=1e-4)


def test_the_least_recently_used_text_is_evicted_from_its_end(target):
    llm = tiny.load(target, kv_cache_tokens=5 * 16)
    first, second = [5] * 33, [6] * 33
    for prompt in (first, second, first, [7] * 17):
        llm.generate([prompt], ONE)
    assert computed(llm, [first]) == [1]
    assert computed(llm, [second]) == [17]


def test_finished_texts_do_not_fill_a_default_cache(target):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 259), k=100) for _ in range(40)]
    touched = []
    for options in ({}, {"kv_cache_tokens": 8000}):
        llm = tiny.load(target, max_batch_size=2, **options)
        llm.generate(prompts, ONE)
        touched.append(llm._engine.loop.block_manager.pool.touched * 16)
    assert touched[0] <= 1024 + 3 * 112 < 40 * 96 <= touched[1]


def spoil_pass(llm, number):
    """A passing fault: in that pass of the target, the first sequence's logits are NaN."""
    runner, calls = tiny.runner_of(llm), tiny.embedded(llm)
    network = runner.model

    def faulty(batch, cache):
        logits = network(batch, cache)
        if len(calls) == number:
            logits[0] = torch.nan
        return logits

    runner.model = faulty


@pytest.mark.parametrize("failing_pass", [1, 3])
def test_nothing_that_a_failed_request_computed_is_used_again(target, failing_pass):
    llm = tiny.load(target)
    spoil_pass(llm, failing_pass)
    assert "BAD_LOGITS" in llm.generate([[*SHARED, 5]], TWENTY)[0].error
    assert computed(llm, [[*SHARED, 5]]) == [49]


def test_those_who_share_a_failed_requests_blocks_compute_their_own(target, uncached):
    llm, prompts = tiny.load(target), [[*SHARED, 5], [*SHARED, 6]]
    spoil_pass(llm, 3)
    calls = tiny.embedded(llm)
    failed, healthy = llm.generate(prompts, TWENTY)
    assert "BAD_LOGITS" in failed.error
    assert list(map(len, calls[:4])) == [49, 2, 2, 49 + 2]
    assert tiny.essence([healthy]) == tiny.essence(uncached.generate(prompts[1:], TWENTY))


def test_a_failure_leaves_the_blocks_that_others_computed(target):
    llm = tiny.load(target)
    llm.generate([[*SHARED, 5]], ONE)
    masked = replace(ONE, allowed_token_ids=[5], banned_token_ids=[5])
    assert "NO_CANDIDATE" in llm.generate([[*SHARED, 6]], masked)[0].error
    assert computed(llm, [[*SHARED, 7]]) == [1]


def random_prompts(rng, count):
    parts = [[token] * length for token, length in [(5, 16), (6, 16), (7, 9), (8, 33)]]
    return [sum(rng.choices(parts, k=rng.randint(1, 3)), []) for _ in range(count)]  # noqa: RUF017


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_requests_under_pressure_equal_their_uncached_runs(target, uncached, seed):
    rng = random.Random(seed)
    llm = tiny.with_perfect_draft(target, kv_cache_tokens=128 + 64 * seed, draft_tokens=3)
    loop = llm._engine.loop
    tiny.after_each_pass(llm, lambda _: setattr(loop, "draft_tokens", rng.choice([0, 0, 3])))
    for _ in range(2):
        prompts = random_prompts(rng, 8)
        params = [replace(ONE, n=rng.randint(1, 2), max_tokens=rng.randint(0, 24)) for _ in prompts]
        expected = uncached.generate(prompts, params)
        assert tiny.essence(llm.generate(prompts, params)) == tiny.essence(expected)
    assert llm.stats.reused_tokens > 0
    assert 0 < llm.stats.accepted_tokens == llm.stats.drafted_tokens


@pytest.mark.parametrize("family", [None, "gemma3", "qwen3_5"])
def test_ctrl_c_at_any_line_of_the_pool_loses_no_block_and_spoils_no_text(target, tmp_path, family):
    folder = tiny.save(families.model(family), tmp_path) if family else target
    llm, rng = tiny.load(folder, kv_cache_tokens=112, max_batch_size=3), random.Random(0)
    uncached = tiny.load(folder, prefix_cache=False)
    params, lines_left = replace(ONE, max_tokens=2), 0
    traced = (block_manager, block_pool, block_table, bounded_caches, prefix_cache)

    def trace(frame, event, _):
        nonlocal lines_left
        if frame.f_code.co_filename not in [each.__file__ for each in traced]:
            return None
        lines_left -= 1
        if lines_left == 0 and frame.f_code.co_name != "<genexpr>":
            raise KeyboardInterrupt
        return trace

    interrupted = 0
    for _ in range(40):
        prompts, lines_left, tracer = (
            random_prompts(rng, 3),
            rng.randrange(1, 1500 if family else 800),
            sys.gettrace(),
        )
        sys.settrace(trace)
        try:
            llm.generate(prompts, params)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(tracer)
        prompts.append([9] * 110)  # needs every block
        assert tiny.ids(llm.generate(prompts, params)) == tiny.ids(
            uncached.generate(prompts, params)
        )
        assert all(pool.is_whole for pool in llm._engine.loop.block_manager.pools)
    assert interrupted > 20
