"""Orders in which to serve jobs, from rules of thumb. Jobs go by their place in one list, sorted by key."""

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
STURDY = Recipe(caution=2.5, whole=0.0, shared=1.0)


class Orders:
    def __init__(
        self, jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings, bound: float
    ) -> None:
        self.shares = _shares(jobs, nodes, cluster)
        self._estimates = [job.estimate for job in jobs]
        self._areas = list(map(mul, self.shares, self._estimates))
        self._bound = bound
        self._one_node = len(nodes) == 1
        self._filling: list[int] = []
        self._whole: list[int] = []
        self._shared: list[int] = []
        for n in sorted(range(len(jobs)), key=self._estimates.__getitem__, reverse=True):
            demand = jobs[n].demand
            if self.shares[n] * len(nodes) > 0.999:
                self._filling.append(n)
            else:
                (self._whole if demand.gpus and demand.gpu_memory is None else self._shared).append(n)

    def by(self, recipe: Recipe) -> list[int]:
        due = [0.0] * len(self.shares)
        filled = self._bound * self._area(self._filling) / (sum(self._areas) or 1)
        streams = [
            (self._filling, 0.0, filled),
            (self._largest_first(self._whole, recipe.whole), filled, self._bound),
            (
                self._largest_first(self._shared, recipe.shared),
                filled,
                filled + (self._bound - filled) * recipe.finish,
            ),
        ]
        for stream, clock, end in streams:
            pace = (end - clock) / (self._area(stream) or 1)
            for n in stream:
                due[n] = min(clock, self._bound - recipe.caution * self._estimates[n])
                clock += self._areas[n] * pace
        (filling, *_), (whole, *_), (shared, *_) = streams
        if self._one_node:
            # These hold up all the others for the same time wherever they go, and first they leave no gap.
            return filling + sorted(whole + shared, key=due.__getitem__)
        return sorted(filling + whole + shared, key=due.__getitem__)

    def _area(self, jobs: list[int]) -> float:
        return sum(map(self._areas.__getitem__, jobs))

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
