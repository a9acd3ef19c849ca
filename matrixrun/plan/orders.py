"""Orders in which to serve jobs, from rules of thumb. Jobs go by their place in one list, sorted by key."""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.job import Job
from matrixrun.plan.ledger import shareable


class Recipe(NamedTuple):
    """Large jobs go first, because small ones fill the gaps that they leave and not the other way round.

    How large a job is, is its share of the cluster times its estimate to a power: `whole` for jobs that
    take whole GPUs, `shared` for the others. Those two kinds advance side by side, so that sharing stays
    on a few GPUs, whose last cells then leave few half empty; the sharing ones are through at `finish`,
    as a part of the run. No job starts so late that `caution` times its estimate would end after the bound.
    """

    caution: float
    whole: float
    shared: float
    finish: float = 1.0


# Of those tried in benchmarks/schedules.py, this one suffers least from wrong estimates.
_STURDY = Recipe(caution=2.5, whole=0.0, shared=1.0)
# In a run many times its longest job the end hardly counts, and it pays to fill each gap with the largest.
_DENSE = _STURDY._replace(shared=0.0)
_LONG_RUN = 20


class Orders:
    def __init__(
        self, jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings, bound: float
    ) -> None:
        self.shares = _shares(jobs, nodes, cluster)
        self._estimates = [job.estimate for job in jobs]
        self._areas = list(map(mul, self.shares, self._estimates))
        total = sum(self._areas)
        self._bound = bound
        self._one_node = len(nodes) == 1
        self._filling: list[int] = []
        self._whole: list[int] = []
        self._shared: list[int] = []
        self._aside: list[int] = []
        for n in sorted(range(len(jobs)), key=self._estimates.__getitem__, reverse=True):
            demand = jobs[n].demand
            if self.shares[n] * len(nodes) > 0.999:
                self._filling.append(n)
            elif not self.shares[n]:
                # It takes none of what is scarce, so its size is counted in cores.
                self._aside.append(n)
                self._areas[n] = demand.cpus * self._estimates[n]
            else:
                (self._whole if demand.gpus and demand.gpu_memory is None else self._shared).append(n)
        self._filling_part = self._area(self._filling) / (total or 1)

    def first(self) -> list[int]:
        return self.by(_DENSE if self._bound > _LONG_RUN * max(self._estimates, default=0) else _STURDY)

    def by(self, recipe: Recipe) -> list[int]:
        due = [0.0] * len(self.shares)
        filled = self._bound * self._filling_part
        whole = self._largest_first(self._whole, recipe.whole)
        shared = self._largest_first(self._shared, recipe.shared)
        aside = sorted(self._aside, key=self._areas.__getitem__, reverse=True)
        early = filled + (self._bound - filled) * recipe.finish
        streams = [
            (self._filling, 0.0, filled),
            (whole, filled, self._bound),
            (shared, filled, early),
            (aside, filled, early),
        ]
        for stream, clock, end in streams:
            pace = (end - clock) / (self._area(stream) or 1)
            for n in stream:
                due[n] = min(clock, self._bound - recipe.caution * self._estimates[n])
                clock += self._areas[n] * pace
        others = whole + shared + aside
        if self._one_node:
            # These hold up all the others for the same time wherever they go, and first they leave no gap.
            return self._filling + sorted(others, key=due.__getitem__)
        return sorted(self._filling + others, key=due.__getitem__)

    def _area(self, jobs: list[int]) -> float:
        return math.fsum(map(self._areas.__getitem__, jobs))

    def _largest_first(self, jobs: list[int], power: float) -> list[int]:
        return sorted(jobs, key=lambda n: self.shares[n] * self._estimates[n] ** power, reverse=True)


def _shares(jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> list[float]:
    """Each job's part of the resource that is scarcest over the whole run."""
    cards = [gpu.memory for node in nodes for gpu in node.gpus]
    card = shareable(max((card or 0 for card in cards), default=0), cluster) or 1
    gpus, cpus, memory = len(cards) or 1, sum(n.cpus for n in nodes) or 1, sum(n.memory for n in nodes) or 1
    demands, least = [job.demand for job in jobs], 1 / cluster.max_per_gpu
    resources = [
        [
            d.gpus / gpus * (1 if d.gpu_memory is None else min(max(d.gpu_memory / card, least), 1))
            for d in demands
        ],
        [d.cpus / cpus for d in demands],
        [d.memory / memory for d in demands],
    ]
    estimates = [job.estimate for job in jobs]
    return max(resources, key=lambda shares: sum(map(mul, shares, estimates)))
