"""Decides which points a bisection tries next, and when it is sure. It does no I/O, and keeps no state.

The first point is the good end and the last is the bad end. The search assumes that a try fails at some
unknown rate from the first bad point on, and never before it. A failure therefore proves a point bad, while a
pass only makes it likelier to be good. Bayes' rule gives each point's chance of being the first bad one.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

# The search ends when its answer is this likely. The margin to 95% allows for a rate that was misjudged.
CONFIDENCE = 0.99
# The bad end is tried until it has failed this often. It is given up if it has never failed in the first
# number of tries, or not often enough in the second.
_FAILURES_AT_BAD_END, _TRIES_FOR_ONE_FAILURE, _MAX_TRIES_AT_BAD_END = 3, 12, 48
# A Beta distribution of the failure rate. It leans toward 1, since most faults strike every time.
_PRIOR_FAILURES, _PRIOR_PASSES = 1.0, 0.5
# How often a step may take a bad point for a good one. Later steps correct that.
_MISS_IN_A_STEP = 0.15
# A failure that would have come again but for this chance is taken to be a one-off.
_MISS_OF_A_ONE_OFF, _MIN_TRIES_OF_A_ONE_OFF = 0.005, 8
# More skipped points than this in a row are broken, and not unlucky.
_MAX_SKIPPED_TO_RETRY = 3
_MIN_SCORE_OF_A_FURTHER_POINT = 0.1


@dataclass(frozen=True)
class Tally:
    """The outcomes of all the tries at one point, and the number of trials that made them."""

    good: int = 0
    bad: int = 0
    skipped: int = 0
    trials: int = 0

    @property
    def is_skipped(self) -> bool:
        return not self.bad and self.skipped > self.good


@dataclass(frozen=True)
class Probe:
    """A request for one trial."""

    point: int
    tries: int
    until_failure: bool = True


@dataclass(frozen=True)
class Found:
    """The first bad point is one of `candidates`. All but the last of them could not be tested."""

    candidates: range
    confidence: float


@dataclass(frozen=True)
class WrongEnd:
    """One end is not as stated."""

    point: int


def next_step(tallies: Sequence[Tally], slots: int) -> list[Probe] | Found | WrongEnd:
    """Return the trials to run next, for `slots` tries at a time, or else the result."""
    step = _check_ends(tallies) or _Estimate(tallies).next_step(slots)
    if not isinstance(step, list):
        return step
    used = list(itertools.accumulate(probe.tries for probe in step))
    return step[: max(bisect.bisect_right(used, slots), 1)]


def suspects(tallies: Sequence[Tally]) -> range:
    """Return the points after the last that passed, up to the first that failed."""
    first_bad = _Estimate(tallies).first_bad
    passed = (point for point in reversed(range(first_bad)) if tallies[point].good)
    return range(next(passed, 0) + 1, first_bad + 1)


def _check_ends(tallies: Sequence[Tally]) -> list[Probe] | WrongEnd | None:
    first, last, end = tallies[0], tallies[-1], len(tallies) - 1
    if not last.trials:
        return [Probe(end, _FAILURES_AT_BAD_END, until_failure=False), *[Probe(0, 1)] * (not first.trials)]
    if last.bad < _FAILURES_AT_BAD_END:
        limit = _MAX_TRIES_AT_BAD_END if last.bad else _TRIES_FOR_ONE_FAILURE
        made = last.good + last.bad + last.skipped
        if not (last.good or last.bad) or made >= limit:
            return WrongEnd(end)
        return [Probe(end, min(made, limit - made), until_failure=False)]
    if first.bad or (first.is_skipped and first.trials > 1):
        return WrongEnd(0)
    missing = _Rate(last.bad, last.good).tries_to_see(_MISS_IN_A_STEP) - first.good
    return [Probe(0, max(missing, 1))] if missing > 0 or first.is_skipped else None


@dataclass(frozen=True)
class _Rate:
    """What the tries at bad points say about the failure rate."""

    failures: int
    passes: int

    def log_likelihood(self, more_passes: int) -> float:
        """Return the likelihood, up to a constant, if this many further passes were at bad points too."""
        passes = _PRIOR_PASSES + self.passes + more_passes
        return math.lgamma(passes) - math.lgamma(_PRIOR_FAILURES + self.failures + passes)

    def tries_to_see(self, miss: float) -> int:
        """Return the number of tries that a bad point passes with at most the chance `miss`."""
        limit = self.log_likelihood(0) + math.log(miss)
        return next(tries for tries in itertools.count(1) if self.log_likelihood(tries) <= limit)


class _Estimate:
    """Where the first bad point is likely to be, once both ends are as stated."""

    def __init__(self, tallies: Sequence[Tally]) -> None:
        self._tallies = tallies
        self._untestable = {point for point, tally in enumerate(tallies) if tally.is_skipped}
        self.first_bad = len(tallies) - 1
        # The rate at the points after `first_bad`, by which its own failure is judged.
        self._later = self._rate = _Rate(tallies[-1].bad, tallies[-1].good)
        passes = 0
        for point in reversed(range(self.first_bad)):
            tally = tallies[point]
            passes += tally.good
            if tally.bad == 1 and self._tries_to_repeat(tally, self._rate) <= 0:
                self._untestable.add(point)
            elif tally.bad:
                self.first_bad, self._later = point, self._rate
                self._rate, passes = _Rate(self._rate.failures + tally.bad, self._rate.passes + passes), 0
        passes_from = itertools.accumulate(tally.good for tally in reversed(tallies[: self.first_bad]))
        certain = self._rate.log_likelihood(0)
        weights = [math.exp(self._rate.log_likelihood(count) - certain) for count in (0, *passes_from)]
        total = sum(weights)
        self._chance_of_bad = [share / total for share in itertools.accumulate(reversed(weights))]

    @staticmethod
    def _tries_to_repeat(tally: Tally, rate: _Rate) -> int:
        """Return how many more tries a point that failed once gets to fail again."""
        return (
            max(rate.tries_to_see(_MISS_OF_A_ONE_OFF), _MIN_TRIES_OF_A_ONE_OFF) - tally.good - tally.skipped
        )

    def next_step(self, slots: int) -> list[Probe] | Found:
        testable = [point for point in range(self.first_bad) if point not in self._untestable]
        parent = testable[-1]
        doubt = self._chance_of_bad[parent]
        if not self._tallies[parent].good or doubt > 0.5:
            tries = self._rate.tries_to_see(_MISS_IN_A_STEP)
            return [Probe(point, tries) for point in self._split(testable, max(slots // tries, 1))]
        return self._confirm(parent) or Found(range(parent + 1, self.first_bad + 1), 1 - doubt)

    def _confirm(self, parent: int) -> list[Probe]:
        """Return the trials that the answer and its parent still need."""
        probes, answer, doubt = [], self._tallies[self.first_bad], self._chance_of_bad[parent]
        if doubt > 1 - CONFIDENCE:
            odds = (1 - CONFIDENCE) / CONFIDENCE * (1 - doubt) / doubt
            rate = _Rate(self._rate.failures, self._rate.passes + self._tallies[parent].good)
            probes.append(Probe(parent, rate.tries_to_see(odds)))
        elif self._tallies[parent].trials < 2:
            probes.append(Probe(parent, 1))
        if answer.bad < 2 or answer.trials < 2:
            tries = self._rate.tries_to_see(_MISS_IN_A_STEP)
            limit = self._tries_to_repeat(answer, self._later) if answer.bad < 2 else tries
            probes.append(Probe(self.first_bad, min(tries, limit)))
        if len(skipped := range(parent + 1, self.first_bad)) <= _MAX_SKIPPED_TO_RETRY:
            probes += [Probe(point, 1) for point in skipped if self._tallies[point].trials < 2]
        return probes

    def _split(self, testable: list[int], count: int) -> list[int]:
        """Return up to `count` points that divide the chances evenly, and are unlikely to be skipped."""
        tried = [point for point, tally in enumerate(self._tallies) if tally.trials]
        chances = {point: self._chance_of_testing(point, tried) for point in testable}
        chosen: list[int] = []
        for share in (number / (count + 1) for number in range(1, count + 1)):
            scores = {
                point: chance * min(bad / share, (1 - bad) / (1 - share))
                for point, chance in chances.items()
                for bad in [self._chance_of_bad[point]]
            }
            best = max(scores, key=scores.__getitem__, default=None)
            if best is not None and (not chosen or scores[best] >= _MIN_SCORE_OF_A_FURTHER_POINT):
                chosen.append(best)
                del chances[best]
        return chosen

    def _chance_of_testing(self, point: int, tried: list[int]) -> float:
        """Guess whether a point can be tested from its tried neighbours, since broken points come in runs."""
        index = bisect.bisect_left(tried, point)
        if tried[index] == point:
            return 1.0
        before, after = tried[index - 1], tried[index]
        nearness = {before: after - point, after: point - before}
        working = sum(weight for other, weight in nearness.items() if other not in self._untestable)
        return max(working / (after - before), 0.05)
