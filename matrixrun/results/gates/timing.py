"""Judges a time or a speed against its baseline, which takes several measurements."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from matrixrun.core.gates import Limit
from matrixrun.results.gates import significance

MIN_ROUNDS = 3
MAX_ROUNDS = 10
# The test is made again after each further round, so each look gets a part of the rate of false alarms.
_SHARE_OF_EACH_LOOK = 1 / (MAX_ROUNDS - MIN_ROUNDS + 1)
_LUCKY_PASS_P = 0.1


@dataclass(frozen=True)
class TimingTest:
    """The outcome for one limit."""

    past_limit: bool
    failed: bool
    undecided: bool  # Whether another measurement should be taken first.


def against_sibling(
    limit: Limit, pairs: Sequence[tuple[float, float]], false_alarm_rate: float
) -> TimingTest:
    """Fail if the medians are past the limit and the change is real.

    There must be at least MIN_ROUNDS pairs, each with the cell's value first.
    """
    own, baseline = zip(*pairs, strict=True)
    past_limit = limit.is_passed_by(median(own), median(baseline))
    if past_limit:
        return _decide(past_limit, _paired_p(limit, own, baseline), false_alarm_rate)
    # On a noisy machine the medians of a few pairs can be within the limit by luck.
    bounds = [limit.bound(value) for value in baseline]
    return TimingTest(past_limit, failed=False, undecided=_paired_p(limit, bounds, own) > _LUCKY_PASS_P)


def against_stored(
    limit: Limit, own: Sequence[float], baseline: Sequence[float], false_alarm_rate: float
) -> TimingTest:
    """Fail if the medians are past the limit and the change is real. Only the cell can be measured again."""
    past_limit = limit.is_passed_by(median(own), median(baseline))
    if len(own) < MIN_ROUNDS:
        return TimingTest(past_limit, failed=False, undecided=past_limit)
    p = significance.unpaired_t_p(*_comparable(limit, own, baseline))
    return _decide(past_limit, p, false_alarm_rate)


def _paired_p(limit: Limit, worse: Sequence[float], better: Sequence[float]) -> float:
    """Return the chance that noise alone would make the first side this much worse than the second."""
    return significance.paired_t_p(list(map(operator.sub, *_comparable(limit, worse, better))))


def _comparable(limit: Limit, *sides: Sequence[float]) -> list[list[float]]:
    """Return each side's values on a scale on which higher is worse, and noise has one size."""
    # Noise in a timing is proportional to it, and the logarithm also tames one very slow run.
    scale = math.log if min(map(min, sides)) > 0 else float
    return [[limit.sign * scale(value) for value in side] for side in sides]


def _decide(past_limit: bool, p: float, false_alarm_rate: float) -> TimingTest:
    is_real = p <= _SHARE_OF_EACH_LOOK * false_alarm_rate
    return TimingTest(past_limit, failed=past_limit and is_real, undecided=past_limit and not is_real)
