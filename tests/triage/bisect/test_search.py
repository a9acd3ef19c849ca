"""Tests the search of `matrixrun bisect` by seeded simulation."""

from statistics import mean

import pytest
from simulated_bisection import History, simulate, simulate_many

from matrixrun.triage.bisect.search import Found, Tally, WrongEnd, next_step


@pytest.mark.parametrize("slots", [1, 2, 7])
@pytest.mark.parametrize("points", [2, 3, 4, 17, 101])
def test_a_steady_fault_is_found_wherever_it_is_and_is_confirmed_with_its_parent(points, slots):
    for first_bad in range(1, points):
        result = simulate(History(points, first_bad), slots=slots)
        assert result.ending.candidates == range(first_bad, first_bad + 1)
        answer, parent = result.tallies[first_bad], result.tallies[first_bad - 1]
        assert min(answer.bad, answer.trials, parent.good, parent.trials) >= 2


@pytest.mark.parametrize(("slots", "steps", "tries"), [(1, 12, 16), (3, 7.5, 19), (7, 5.5, 24)])
def test_more_slots_take_fewer_steps_and_are_never_overfilled(slots, steps, tries):
    results = [result for _, result in simulate_many(50, slots)]
    assert mean(len(result.steps) for result in results) <= steps
    assert mean(result.tries for result in results) <= tries
    for step in (step for result in results for step in result.steps):
        assert len({probe.point for probe in step}) == len(step)
        assert len(step) == 1 or sum(probe.tries for probe in step) <= slots


def test_a_broken_stretch_is_passed_in_few_tries_unless_the_fault_is_in_it_or_right_after_it():
    for first_bad in range(1, 101):
        result = simulate(History(101, first_bad, broken=range(40, 60)))
        if 40 <= first_bad <= 60:
            assert result.ending.candidates == range(40, 61)
        else:
            assert result.ending.candidates == range(first_bad, first_bad + 1)
            assert sum(tally.skipped for tally in result.tallies) <= 6


@pytest.mark.parametrize(
    "history",
    [
        {"rate": 0.9},
        {"rate": 0.5},
        {"rate": 0.5, "slots": 7},
        {"rate": 0.5, "points": 4},
        {"rate": 0.5, "broken": range(40, 60)},
        {"rate": 0.5, "other_failures": 0.1},
        {"rate": 0.25},
        {"false_failures": 0.02},
    ],
    ids=str,
)
def test_a_flaky_failure_gets_a_wrong_answer_less_than_one_time_in_twenty(history):
    results = list(simulate_many(200, **history))
    answered = [(planted, result) for planted, result in results if isinstance(result.ending, Found)]
    assert len(answered) >= 0.9 * len(results)
    assert mean(result.is_wrong(planted) for planted, result in answered) < 0.05


@pytest.mark.parametrize(
    ("history", "end"),
    [
        (History(50, 0), 0),
        (History(50, 50), 49),
        (History(50, 20, broken=range(1)), 0),
        (History(50, 20, broken=range(49, 50)), 49),
    ],
)
def test_an_end_that_is_not_as_stated_stops_the_search_before_any_other_point(history, end):
    result = simulate(history)
    assert result.ending == WrongEnd(end)
    assert not any(tally.trials for tally in result.tallies[1:-1])


def test_a_good_end_that_is_flaky_too_is_not_blamed_on_a_later_point():
    results = [simulate(History(50, 0, rate=0.5), seed) for seed in range(200)]
    assert mean(isinstance(result.ending, Found) for result in results) < 0.05


def test_a_failure_that_does_not_come_again_is_not_blamed():
    one_off, steady = Tally(good=8, bad=1, trials=3), Tally(bad=3, trials=2)
    good = Tally(good=3, trials=2)
    assert next_step([good, one_off, good, steady, steady], 1).candidates == range(3, 4)
