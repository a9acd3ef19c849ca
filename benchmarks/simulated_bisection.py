"""Runs the search of `matrixrun bisect` on a made-up history, in which a try is a draw of a random number."""

import random
from dataclasses import dataclass, replace

from matrixrun.triage.bisect.search import Found, Tally, WrongEnd, next_step


@dataclass(frozen=True)
class History:
    points: int
    first_bad: int
    rate: float = 1.0  # How often a try fails from `first_bad` on.
    broken: range = range(0)  # The points at which every try fails in another way.
    other_failures: float = 0.0  # How often any try does.
    false_failures: float = 0.0  # How often a try at a good point fails with the same cause.

    def attempt(self, point, rng):
        if point in self.broken or rng.random() < self.other_failures:
            return "skipped"
        rate = self.rate if point >= self.first_bad else self.false_failures
        return "bad" if rng.random() < rate else "good"


@dataclass(frozen=True)
class Simulated:
    ending: Found | WrongEnd
    tallies: list[Tally]
    steps: list[list]

    @property
    def tries(self):
        return sum(tally.good + tally.bad + tally.skipped for tally in self.tallies)

    def is_wrong(self, history):
        return isinstance(self.ending, Found) and history.first_bad not in self.ending.candidates


def simulate(history, seed=0, slots=1):
    rng, tallies, steps = random.Random(seed), [Tally()] * history.points, []
    while isinstance(step := next_step(tallies, slots), list):
        steps.append(step)
        assert len(steps) < 2000, "the search does not end"
        for probe in step:
            assert probe.tries >= 1
            tally = replace(tallies[probe.point], trials=tallies[probe.point].trials + 1)
            for _ in range(probe.tries):
                outcome = history.attempt(probe.point, rng)
                tally = replace(tally, **{outcome: getattr(tally, outcome) + 1})
                if probe.until_failure and outcome != "good":
                    break
            tallies[probe.point] = tally
    return Simulated(step, tallies, steps)


def simulate_many(count, slots=1, points=101, **history):
    """Yield (history, result) for faults at random points. The same arguments give the same results."""
    for seed in range(count):
        planted = History(points, random.Random(-seed - 1).randrange(1, points), **history)
        yield planted, simulate(planted, seed, slots)
