"""The statistical tests, against published tables and hand calculation."""

import math

import pytest

from matrixrun.results.gates import significance


@pytest.mark.parametrize(
    ("lost", "gained", "p"), [(10, 2, 79 / 4096), (0, 0, 1), (5, 0, 1 / 32), (0, 5, 1), (1, 1, 3 / 4)]
)
def test_rows_that_changed_once_give_mcnemars_exact_test(lost, gained, p):
    assert significance.sign_flip_p([1] * lost + [-1] * gained + [0] * 9) == pytest.approx(p)


def test_the_approximation_for_many_rows_is_near_the_exact_value():
    exact = sum(math.comb(500, lost) for lost in range(280, 501)) / 2**500
    assert significance.sign_flip_p([1] * 280 + [-1] * 220) == pytest.approx(exact, rel=0.02)


def test_a_row_that_was_lost_twice_weighs_double():
    # Of the 8 ways to give signs to 2, 1 and 1, three sum to 2 or more.
    assert significance.sign_flip_p([2, 1, -1]) == pytest.approx(3 / 8)


@pytest.mark.parametrize(
    ("count", "t", "p"), [(2, 6.314, 0.05), (3, 2.920, 0.05), (5, 3.747, 0.01), (10, 4.297, 0.001)]
)
def test_the_paired_t_test_gives_the_critical_values(count, t, p):
    # These have a mean of 0 and a standard error of 1.
    noise = [count - 1] + [-1] * (count - 1)
    assert significance.paired_t_p([t + value for value in noise]) == pytest.approx(p, rel=0.002)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ([value + 2.920 * math.sqrt(1 / 3 + 1) for value in (-1, 0, 1)], [0]),
        ([value + 2.132 * math.sqrt(2 / 3) for value in (-1, 0, 1)], [-1, 0, 1]),
    ],
)
def test_the_unpaired_t_test_gives_the_critical_values(own, other):
    assert significance.unpaired_t_p(own, other) == pytest.approx(0.05, rel=0.002)
    assert significance.unpaired_t_p(other, own) == pytest.approx(0.95, rel=0.002)
