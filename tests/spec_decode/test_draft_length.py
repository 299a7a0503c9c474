"""draft_tokens: auto drafts as much as pays, by a clock that the tests own."""

import random
import statistics

import pytest

from engine import SamplingParams
from tests import tiny
from tests.spec_decode.clock import Machine, RecordedMachine, without_lookups

PROMPT = list(range(5, 35))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Models that say 1 and 2 at any odds. Banning 1 makes the second agree with the first."""
    logits = {"target": [0, 90, 50, *[0] * 61], "other": [0, 0, 90, *[0] * 61]}
    return {
        name: tiny.save(tiny.constant(each, eos_token_id=None), tmp_path_factory.mktemp(name))
        for name, each in logits.items()
    }


def load(folders, draft, **machine):
    llm = tiny.load(folders["target"], draft=folders.get(draft, draft), prefix_cache=False)
    return without_lookups(llm) if draft in folders else llm, Machine(llm, **machine)


def speedup(llm, machine, tokens=128, prompts=1, **settings):
    """Against a run with no draft, worked out by hand for the same machine."""
    start = machine.now
    llm.generate([PROMPT] * prompts, SamplingParams(seed=1, max_tokens=tokens, **settings))
    passes = [prompts * len(PROMPT), *[prompts] * (tokens - 1)]
    return sum(max(1, each / machine.free) for each in passes) / (machine.now - start)


def test_a_perfect_draft_comes_near_the_most_that_the_machine_allows(folders):
    # At best 6 tokens take 1 + 5 * 0.2, and the prompt takes 5 + 1: a speedup of 2.8.
    assert speedup(*load(folders, "target"), 200) > 2.5


def test_a_fair_draft_comes_near_its_best_fixed_length_with_the_same_text(target, draft, plain):
    params, times = SamplingParams(seed=1, max_tokens=200, ignore_eos=True), {}
    expected = tiny.ids(plain.generate([PROMPT], params))
    for length in ("auto", 0, 2, 7):
        llm = tiny.load(target, draft=draft, draft_tokens=length)
        machine = Machine(llm)
        assert tiny.ids(llm.generate([PROMPT], params)) == expected
        times[length] = machine.now
    assert times["auto"] < 1.07 * times[2] < min(times[0], times[7])


def test_a_copied_text_gets_long_drafts_where_tokens_cost_little(folders):
    llm, machine = load(folders, "ngram", free=30)
    assert speedup(llm, machine, 300) > 10
    assert max(machine.fed[1:]) == 24


def test_a_useless_draft_costs_a_few_steps_once_and_then_a_hundredth(folders):
    llm, machine = load(folders, "other", free=10)
    assert 0.96 < speedup(llm, machine) < 1
    assert 0.985 < statistics.mean(speedup(llm, machine, 200) for _ in range(6)) < 1
    assert llm.stats.accepted_tokens == 0


def test_a_draft_that_becomes_useful_is_taken_up_again(folders):
    llm, machine = load(folders, "other", free=10)
    speedup(llm, machine, 100)
    assert llm.stats.accepted_tokens == 0
    assert [speedup(llm, machine, 200, banned_token_ids=[1]) for _ in range(5)][-1] > 2


@pytest.mark.parametrize("first", [0, 50])
@pytest.mark.parametrize("recording", ["quiet", "busy"])
def test_on_real_timings_it_loses_little_and_comes_near_the_best_length(
    folders, target, draft, recording, first
):
    def milliseconds(model, **options):
        llm = tiny.load(model, **options)
        machine = RecordedMachine(llm, recording, first)
        if options["draft"] != "none":
            without_lookups(llm)
        llm.generate([PROMPT], SamplingParams(seed=1, max_tokens=400, ignore_eos=True))
        return machine.now

    plain = milliseconds(folders["target"], draft="none")
    assert plain / milliseconds(folders["target"], draft=folders["other"]) > 0.97
    best = min(milliseconds(target, draft=draft, draft_tokens=length) for length in (2, 4))
    assert milliseconds(target, draft=draft) < 1.07 * best < plain


def test_a_large_batch_gets_no_draft_where_tokens_cost_time_and_a_lone_prompt_still_does(folders):
    llm, machine = load(folders, "target", free=10)
    drafts = tiny.embedded(llm, "draft")
    assert speedup(llm, machine, 64, prompts=32) > 0.99
    assert not drafts
    assert speedup(llm, machine) > 2
    assert speedup(llm, machine, 40, prompts=32) > 0.99


def test_a_batch_tries_no_draft_that_promises_only_to_break_even(folders):
    """A token that is right 0.75 of the time would take 0.2 of a step, and 0.5 to verify."""
    llm, machine = load(folders, "other")
    drafts = tiny.embedded(llm, "draft")
    machine.time = lambda tokens, is_draft=False: (0.2 if is_draft else 1) * (4 + tokens)
    llm.generate([PROMPT] * 4, SamplingParams(seed=1, max_tokens=400, ignore_eos=True))
    assert not drafts


def test_a_large_batch_gets_a_draft_where_tokens_are_free(folders):
    assert speedup(*load(folders, "target", free=1000), 100, prompts=32) > 2


def test_a_draft_that_is_slower_than_its_size_suggests_is_dropped(folders):
    llm, machine = load(folders, "target", free=1000, share=1.2)
    speedup(llm, machine, 120)
    assert set(machine.fed[-60:]) == {1}


def test_a_long_prompt_is_not_read_by_the_draft_for_a_few_tokens(folders):
    llm, _ = load(folders, "target")
    drafts = tiny.embedded(llm, "draft")
    llm.generate([PROMPT * 30], SamplingParams(max_tokens=16))
    assert not drafts


def test_no_retry_reads_a_prompt_for_an_answer_too_short_to_repay_that(folders):
    llm, machine = load(folders, "other", free=10)
    for _ in range(250):
        llm.generate([PROMPT], SamplingParams(max_tokens=3))
    assert sum(1 < each < len(PROMPT) for each in machine.fed) < 5


@pytest.mark.parametrize("seed", range(3))
def test_noise_outliers_and_a_change_of_pace_do_not_mislead_it(folders, seed):
    def delay(step):
        rng = random.Random(1000 * seed + step)
        return rng.uniform(1, 1.2) * (50 if step % 7 == seed else 1) * (3 if step > 20 else 1)

    llm, machine = load(folders, "target", delay=delay)
    speedup(llm, machine, 300)
    assert len(machine.fed) < 300 / 4
    llm, machine = load(folders, "other", delay=delay)
    speedup(llm, machine, 100)
    assert llm.stats.drafted_tokens < 15


def test_a_clock_that_stands_still_changes_no_text(folders):
    llm, _ = load(folders, "target", delay=lambda step: 0)
    assert tiny.ids(llm.generate([PROMPT], SamplingParams(max_tokens=9))) == [[1] * 9]


@pytest.mark.parametrize("value", ["many", -1, 1.5, True, None])
def test_draft_tokens_is_auto_or_a_count(target, value):
    with pytest.raises(ValueError, match="draft_tokens must be auto or a whole number, 0 or more"):
        tiny.load(target, draft_tokens=value)
