"""A step here takes pace * (1 + depth / 4), so a depth of 2 adds half a step."""

import pytest

from engine.spec_decode.estimates import FORGET_STEPS, SAMPLES, Budget, StepCosts


def measured(*steps, size=1):
    costs = StepCosts()
    for depth, pace in steps:
        costs.record(size, depth, pace * (1 + depth / 4), token_seconds=pace / 10)
    return costs


PAIRS = [(0, 1), (2, 1)] * 2


def test_a_prefill_gives_the_guess_and_two_samples_outvote_it():
    assert measured((0, 2)).of_depth(2) == pytest.approx(0.2)
    assert measured((0, 2), size=8).of_depth(2) == pytest.approx(1.6)
    assert measured((0, 2), (2, 2)).of_depth(2) == pytest.approx(0.2)
    costs = measured((0, 2), (2, 2), (0, 2), (2, 2))
    assert (costs.plain, costs.of_depth(2)) == (2, 0.5)


@pytest.mark.parametrize("odd_pace", [0.1, 50])
@pytest.mark.parametrize("depth", [0, 2])
def test_one_odd_step_does_not_count(depth, odd_pace):
    assert measured(*PAIRS, (depth, odd_pace), *PAIRS).of_depth(2) == 0.5


def test_one_slow_plain_step_does_not_make_a_batchs_drafts_look_free():
    costs = measured((0, 2), (2, 1), size=8)
    assert [costs.of_depth(x) for x in (1, 2, 3)] == pytest.approx([0.8, 1.6, 2.4])


def test_a_few_tokens_that_ride_free_do_not_price_one_for_every_sequence():
    costs = StepCosts()
    for depth in [0, 0.25, 0, 0.5] * 3:
        costs.record(4, depth, seconds=1, token_seconds=0.1)
    assert costs.of_depth(1) > 0.39


@pytest.mark.parametrize("pace", [0.3, 3])
def test_a_change_of_pace_changes_no_cost(pace):
    costs = measured(*PAIRS, *[(2, pace)] * 20, *[(5, pace), (2, pace)] * 2)
    assert (costs.plain, costs.of_depth(2), costs.of_depth(5)) == pytest.approx((pace, 0.5, 1.25))


def test_a_cost_that_was_put_too_high_is_forgotten():
    slow = [(0, 1), (2, 9)] * SAMPLES
    assert measured(*slow).of_depth(2) > 10
    assert measured(*slow, *[(0, 1)] * SAMPLES * FORGET_STEPS).of_depth(2) == pytest.approx(0.2)


def test_plain_steps_are_asked_for_ever_more_rarely():
    costs, plain = StepCosts(), []
    for step in range(400):
        plain += [step] * (is_plain := costs.needs_plain_step)
        costs.record(1, 0 if is_plain else 3, 1, 0.1)
    assert plain == [0, 4, 20, 84, 213, 342]


def test_a_first_draft_is_soon_checked_however_late_it_comes():
    costs = measured(*[(0, 1)] * 200, *[(2, 1)] * 3)
    assert costs.needs_plain_step


def test_a_budget_is_refilled_by_time_and_saves_only_so_much():
    budget = Budget(0)
    budget.add(1000)
    budget.add(-9)
    waited = 0
    while budget.steps < 0:
        budget.add(0)
        waited += 1
    assert waited == 126
