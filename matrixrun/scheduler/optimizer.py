"""Searches for the job order with the shortest makespan. It counts trials, not time, so it is repeatable."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.ordering import OrderBuilder, OrderingWeights
from matrixrun.scheduler.simulation import Simulation, simulate

# The search stops this near the bound. An order tuned further suffers more from wrong estimates.
_TARGET_RATIO = 1.01
_MAX_PLACEMENTS = 40_000  # The search's budget: trials times parts.
_TRIALS_PER_PAIR = 6  # Caps the trials of a few jobs, which have few orders.
# With more jobs than this, the idle time at the end is a tiny part of the run, and a search gains nothing.
_MAX_JOBS = 4_000
_HEURISTIC_SHARE = 0.25  # The share of trials that use heuristic orders rather than mutations.
_MAX_HEURISTIC_TRIALS = 60
# After this many orders in a row that were already tried, hardly any others are left.
_MAX_REPEATS = 150
# The weights in `_score`, tuned on benchmarks/schedules.py.
_LATENESS_POWER = 8
_MAKESPAN_WEIGHT = 0.3
_OVERRUN_WEIGHT = 0.1


class _Candidate(NamedTuple):
    order: list[int]
    simulation: Simulation


class OrderOptimizer:
    """A local search over orders. `jobs` are sorted by key, and an order is a list of indexes into them."""

    def __init__(
        self, jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings, bound: float
    ) -> None:
        self._jobs, self._nodes, self._cluster, self._bound = jobs, nodes, cluster, bound
        self._orders = OrderBuilder(jobs, nodes, cluster, bound)
        self._random = random.Random(0)
        self._trials = 0
        if 1 < len(jobs) <= _MAX_JOBS:
            parts = sum(job.demand.part_count for job in jobs)
            self._trials = min(_TRIALS_PER_PAIR * len(jobs) ** 2, _MAX_PLACEMENTS // parts)

    def optimize(self) -> Simulation:
        best = self._improve(self._orders.initial(), [], self._bound * _TARGET_RATIO, self._trials)
        if urgent := [index for index in best.order if self._jobs[index].urgent]:
            best = self._move_urgent_first(best, urgent)
        return best.simulation

    def _simulate(self, order: list[int]) -> _Candidate:
        jobs = map(self._jobs.__getitem__, order)
        ranked = [Job(job.key, job.demand, job.estimate, rank, job.urgent) for rank, job in enumerate(jobs)]
        return _Candidate(order, simulate(ranked, self._nodes, self._cluster))

    def _improve(self, order: list[int], prefix: list[int], goal: float, trials: int) -> _Candidate:
        """Try heuristic orders, then mutations, until the makespan reaches `goal`. `prefix` stays first."""
        best = current = self._simulate(_with_prefix(prefix, order))
        if best.simulation.makespan <= goal or not trials:
            return best
        classes = self._equivalence_classes()
        heuristic_trials = min(trials * _HEURISTIC_SHARE, _MAX_HEURISTIC_TRIALS)
        score, stalled, repeats, seen = self._score(current), 0, 0, set()
        for number in range(trials):
            # With few jobs, the search soon reaches an order that no mutation improves, so it restarts.
            restart = stalled > 4 * len(order)
            use_heuristic = restart or number < heuristic_trials
            order = _with_prefix(prefix, self._heuristic_order() if use_heuristic else self._mutate(current))
            stalled += 1
            pattern = tuple(map(classes.__getitem__, order))
            repeats = repeats + 1 if pattern in seen else 0
            if repeats > _MAX_REPEATS:
                break
            if repeats and not restart:
                continue
            seen.add(pattern)
            candidate = self._simulate(order)
            if candidate.simulation.makespan < best.simulation.makespan:
                best = candidate
                if best.simulation.makespan <= goal:
                    break
            if (candidate_score := self._score(candidate)) < score or restart:
                stalled = 0
            if candidate_score <= score or restart:
                current, score = candidate, candidate_score
        return best

    def _equivalence_classes(self) -> list[int]:
        """Return a number for each job. Jobs with equal demand and estimate get the same number."""
        numbers: dict[tuple[Demand, float], int] = {}
        return [numbers.setdefault((job.demand, job.estimate), len(numbers)) for job in self._jobs]

    def _score(self, candidate: _Candidate) -> float:
        """Rate an order. Lower is better.

        Few single mutations change the makespan, so the score also counts how late all the work is done, and
        how far jobs would run past the end if they took twice their estimates.
        """
        order, (starts, makespan) = candidate
        lateness = sum(
            self._orders.shares[order[int(job.rank or 0)]]
            * ((end / self._bound) ** _LATENESS_POWER - (time / self._bound) ** _LATENESS_POWER)
            for job, time, end, _ in starts
        )
        overruns = (max(start.end + start.job.estimate - makespan, 0) for start in starts)
        penalty = _MAKESPAN_WEIGHT * makespan + _OVERRUN_WEIGHT * math.hypot(*overruns)
        return float(lateness ** (1 / _LATENESS_POWER)) + penalty / self._bound

    def _heuristic_order(self) -> list[int]:
        """Build an order with random weights."""
        uniform = self._random.uniform
        whole_power = max(uniform(-2, 1.5), 0)
        return self._orders.build(OrderingWeights(uniform(1, 4), whole_power, uniform(0, 2), uniform(0.5, 1)))

    def _mutate(self, candidate: _Candidate) -> list[int]:
        """Move a job that ends late forward, move a random job, or swap two nearby jobs."""
        order, random_fraction = list(candidate.order), self._random.random
        last = len(order) - 1

        # Most time is lost at the end, and a change there leaves the earlier placements alone.
        def late_position(limit: int) -> int:
            return limit - int((limit + 1) * random_fraction() ** 2)

        move = random_fraction()
        if move < 0.3:
            latest = sorted(candidate.simulation.starts, key=lambda start: -start.end)
            position = int(latest[min(int(self._random.expovariate(0.7)), last)].job.rank or 0)
            order.insert(late_position(max(position - 1, 0)), order.pop(position))
        elif move < 0.6:
            order.insert(late_position(last), order.pop(late_position(last)))
        else:
            one = late_position(last)
            other = (one - self._random.randint(1, 8)) % len(order)
            order[one], order[other] = order[other], order[one]
        return order

    def _move_urgent_first(self, best: _Candidate, urgent: list[int]) -> _Candidate:
        """Move the urgent jobs forward, as far as that does not lengthen the makespan."""
        # Each order rounds the sum of the estimates differently, so equal makespans may differ a little.
        makespan = best.simulation.makespan * (1 + 1e-9)
        all_first = self._improve(best.order, urgent, makespan, self._trials // 2)
        if all_first.simulation.makespan <= makespan:
            return all_first
        best = self._simulate(self._urgent_first_among_equals(best.order))
        for index in reversed(urgent[: self._trials // 4]):
            rest = [other for other in best.order if other != index]
            for position in (0, best.order.index(index) // 2):
                candidate = self._simulate([*rest[:position], index, *rest[position:]])
                starts_earlier = _start_time(candidate, index) < _start_time(best, index)
                if starts_earlier and candidate.simulation.makespan <= makespan:
                    best = candidate
                    break
        return best

    def _urgent_first_among_equals(self, order: list[int]) -> list[int]:
        """Among jobs with equal demand and estimate, put urgent ones first. The makespan stays the same."""
        classes = self._equivalence_classes()
        queues: dict[int, deque[int]] = defaultdict(deque)
        for index in sorted(order, key=lambda index: not self._jobs[index].urgent):
            queues[classes[index]].append(index)
        return [queues[classes[index]].popleft() for index in order]


def _with_prefix(prefix: list[int], order: list[int]) -> list[int]:
    in_prefix = set(prefix)
    return prefix + [index for index in order if index not in in_prefix] if prefix else order


def _start_time(candidate: _Candidate, index: int) -> float:
    rank = candidate.order.index(index)
    return next(start.time for start in candidate.simulation.starts if start.job.rank == rank)
