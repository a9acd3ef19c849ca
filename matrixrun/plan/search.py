"""Looks for the order that the packer finishes soonest. It is bounded by work, so it is repeatable."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.demand import Demand
from matrixrun.plan.job import Job
from matrixrun.plan.orders import Orders, Recipe
from matrixrun.plan.trial import Trial, simulate

# Estimates are not this good, and an order tuned further only suffers more when they are wrong.
_NEAR_ENOUGH = 1.01
_MOST_PLACEMENTS = 40_000
_TRIALS_PER_PAIR = 6
# With more jobs than this the ragged end is a tiny part of the run, and a few more trials gain nothing.
_MOST_JOBS = 4_000
_RECIPE_PART = 0.25
_MOST_RECIPES = 60
# This many known orders in a row mean that there are hardly any others.
_MOST_REPEATS = 150
# The weights in `_score`, tuned on benchmarks/schedules.py.
_POWER = 8
_MAKESPAN = 0.3
_RISK = 0.1


class _Candidate(NamedTuple):
    order: list[int]
    trial: Trial


class Search:
    """`jobs` are sorted by key, and an order is a list of places in them."""

    def __init__(
        self, jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings, bound: float
    ) -> None:
        self._jobs, self._nodes, self._cluster, self._bound = jobs, nodes, cluster, bound
        self._orders = Orders(jobs, nodes, cluster, bound)
        self._random = random.Random(0)
        few = 1 < len(jobs) <= _MOST_JOBS
        self._trials = min(_TRIALS_PER_PAIR * len(jobs) ** 2, _MOST_PLACEMENTS // len(jobs)) if few else 0

    def best(self) -> Trial:
        best = self._improve(self._orders.first(), [], self._bound * _NEAR_ENOUGH, self._trials)
        if urgent := [n for n in best.order if self._jobs[n].urgent]:
            best = self._hurry(best, urgent)
        return best.trial

    def _try(self, order: list[int]) -> _Candidate:
        jobs = map(self._jobs.__getitem__, order)
        ranked = [Job(job.key, job.demand, job.estimate, rank, job.urgent) for rank, job in enumerate(jobs)]
        return _Candidate(order, simulate(ranked, self._nodes, self._cluster))

    def _improve(self, order: list[int], front: list[int], goal: float, trials: int) -> _Candidate:
        """Try other recipes, then small changes, until the makespan is `goal`. `front` stays in front."""
        best = current = self._try(_behind(front, order))
        if best.trial.makespan <= goal or not trials:
            return best
        kinds, recipes = self._kinds(), min(trials * _RECIPE_PART, _MOST_RECIPES)
        score, stalled, repeats, seen = self._score(current), 0, 0, set()
        for number in range(trials):
            # Few jobs soon reach an order that no small change improves, so the search starts afresh.
            afresh = stalled > 4 * len(order)
            order = self._by_recipe() if afresh or number < recipes else self._changed(current)
            order, stalled = _behind(front, order), stalled + 1
            pattern = tuple(map(kinds.__getitem__, order))
            repeats = repeats + 1 if pattern in seen else 0
            if repeats > _MOST_REPEATS:
                break
            if repeats and not afresh:
                continue
            seen.add(pattern)
            candidate = self._try(order)
            if candidate.trial.makespan < best.trial.makespan:
                best = candidate
                if best.trial.makespan <= goal:
                    break
            if (new := self._score(candidate)) < score or afresh:
                stalled = 0
            if new <= score or afresh:
                current, score = candidate, new
        return best

    def _kinds(self) -> list[int]:
        """A number for each job, the same for twins: jobs of one demand and estimate."""
        numbers: dict[tuple[Demand, float], int] = {}
        return [numbers.setdefault((job.demand, job.estimate), len(numbers)) for job in self._jobs]

    def _score(self, candidate: _Candidate) -> float:
        """Lower is better. Few single changes move the makespan, so how late all the work is counts too.

        So does how far jobs would run past the end if they took twice their estimates.
        """
        order, trial, shares = *candidate, self._orders.shares
        lateness = sum(
            shares[order[int(job.rank or 0)]]
            * ((end / self._bound) ** _POWER - (time / self._bound) ** _POWER)
            for job, time, end, _, _ in trial.starts
        )
        overruns = (max(end + job.estimate - trial.makespan, 0) for job, _, end, _, _ in trial.starts)
        exposed = _MAKESPAN * trial.makespan + _RISK * math.hypot(*overruns)
        return float(lateness ** (1 / _POWER)) + exposed / self._bound

    def _by_recipe(self) -> list[int]:
        uniform = self._random.uniform
        whole = max(uniform(-2, 1.5), 0)
        return self._orders.by(Recipe(uniform(1, 4), whole, shared=uniform(0, 2), finish=uniform(0.5, 1)))

    def _changed(self, candidate: _Candidate) -> list[int]:
        order, chance = list(candidate.order), self._random.random
        last = len(order) - 1

        # Time is lost mostly at the end, and a change there leaves what went well before it alone.
        def late_place(limit: int) -> int:
            return limit - int((limit + 1) * chance() ** 2)

        move = chance()
        if move < 0.3:
            latest = sorted(candidate.trial.starts, key=lambda start: -start.end)
            place = int(latest[min(int(self._random.expovariate(0.7)), last)].job.rank or 0)
            order.insert(late_place(max(place - 1, 0)), order.pop(place))
        elif move < 0.6:
            order.insert(late_place(last), order.pop(late_place(last)))
        else:
            one = late_place(last)
            other = (one - self._random.randint(1, 8)) % len(order)
            order[one], order[other] = order[other], order[one]
        return order

    def _hurry(self, best: _Candidate, urgent: list[int]) -> _Candidate:
        """Bring the urgent jobs forward, as far as that leaves the makespan no longer."""
        makespan = best.trial.makespan
        together = self._improve(best.order, urgent, makespan, self._trials // 2)
        if together.trial.makespan <= makespan:
            return together
        best = self._try(self._among_twins(best.order))
        for n in reversed(urgent[: self._trials // 4]):
            rest = [other for other in best.order if other != n]
            for place in (0, best.order.index(n) // 2):
                candidate = self._try([*rest[:place], n, *rest[place:]])
                if candidate.trial.makespan <= makespan and _start(candidate, n) < _start(best, n):
                    best = candidate
                    break
        return best

    def _among_twins(self, order: list[int]) -> list[int]:
        """Twins can trade places for nothing."""
        kinds, places = self._kinds(), defaultdict(list)
        for place, n in enumerate(order):
            places[kinds[n]].append(place)
        changed = list(order)
        for twins in places.values():
            urgent_first = sorted((order[place] for place in twins), key=lambda n: not self._jobs[n].urgent)
            for place, n in zip(twins, urgent_first, strict=True):
                changed[place] = n
        return changed


def _behind(front: list[int], order: list[int]) -> list[int]:
    taken = set(front)
    return front + [n for n in order if n not in taken] if front else order


def _start(candidate: _Candidate, n: int) -> float:
    rank = candidate.order.index(n)
    return next(start.time for start in candidate.trial.starts if start.job.rank == rank)
