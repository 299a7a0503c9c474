"""A step here takes pace * (1 + depth / 4), so every slope is a quarter."""

import pytest

from engine.spec_decode.estimates import StepCosts


def measured(*steps):
    costs = StepCosts()
    for depth, pace in steps:
        costs.record(depth, pace * (1 + depth / 4))
    return costs


def test_a_slope_is_known_after_three_plain_steps_and_three_of_its_own():
    assert measured(*[(0, 2)] * 3, *[(2, 2)] * 2).slope(2) is None
    costs = measured(*[(0, 2)] * 3, *[(2, 2)] * 3)
    assert (costs.plain, costs.slope(2)) == (2, 0.25)


@pytest.mark.parametrize("odd_pace", [0.9, 50])
def test_one_odd_step_does_not_count(odd_pace):
    assert measured(*[(0, 1)] * 3, (2, 1), (2, odd_pace), (2, 1)).slope(2) == 0.25


def test_a_machine_that_speeds_up_does_not_make_a_new_depth_look_free():
    costs = measured(*[(0, 3)] * 3, *[(2, 3)] * 3, (4, 1), *[(0, 1)] * 3, *[(4, 1)] * 3)
    assert (costs.plain, costs.slope(4)) == (1, 0.25)


def test_if_it_speeds_up_before_any_slope_is_known_plain_steps_are_timed_again():
    assert measured(*[(0, 3)] * 3, (2, 1)).plain is None
    assert measured(*[(0, 3)] * 3, (2, 1), *[(0, 1)] * 3, *[(2, 1)] * 3).slope(2) == 0.25
