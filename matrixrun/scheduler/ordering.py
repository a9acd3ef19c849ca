"""Heuristic orders in which to start jobs. An order is a list of indexes into the list of jobs."""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.allocations import shareable
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import Job


class OrderingWeights(NamedTuple):
    """The parameters of the heuristic.

    Large jobs go first, because small ones can fill the gaps that they leave. A job's size is its share of
    the cluster times its estimate to a power. Jobs on whole GPUs and the other jobs advance side by side.
    That keeps sharing on a few GPUs, so few are left half empty at the end.
    """

    # Each job starts early enough to take this many times its estimate within the makespan's bound.
    overrun_factor: float
    whole_power: float  # The power of the estimate, for jobs that take whole GPUs.
    shared_power: float  # The same, for the other jobs.
    shared_finish: float = 1.0  # The fraction of the run by which those other jobs should be done.


# Of the weights tried in benchmarks/schedules.py, these suffer least from wrong estimates.
_ROBUST = OrderingWeights(overrun_factor=2.5, whole_power=0.0, shared_power=1.0)
# In a long run the end hardly counts, and it pays to fill each gap with the largest job that fits.
_DENSE = _ROBUST._replace(shared_power=0.0)
_LONG_RUN = 20  # A run is long if it takes this many times its longest job.


class OrderBuilder:
    """Builds orders of one set of jobs, given a lower `bound` on their makespan.

    A job's area is its share of the cluster times its estimate.
    """

    def __init__(
        self, jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings, bound: float
    ) -> None:
        self.shares = _shares(jobs, nodes, cluster)
        self._estimates = [job.estimate for job in jobs]
        self._areas = list(map(mul, self.shares, self._estimates))
        total = sum(self._areas)
        self._bound = bound
        self._one_node = len(nodes) == 1
        self._full_node: list[int] = []
        self._whole: list[int] = []
        self._shared: list[int] = []
        self._non_scarce: list[int] = []
        for index in sorted(range(len(jobs)), key=self._estimates.__getitem__, reverse=True):
            demand = jobs[index].demand
            if self.shares[index] * len(nodes) > 0.999:
                self._full_node.append(index)
            elif not self.shares[index]:
                # The job takes none of the scarcest resource, so its area is counted in cores.
                self._non_scarce.append(index)
                self._areas[index] = sum(part.cpus for part in demand.parts) * self._estimates[index]
            else:
                (self._whole if demand.gpus and demand.gpu_memory is None else self._shared).append(index)
        # The jobs that span the most nodes go first, because the others can fill the nodes that they leave.
        self._full_node.sort(key=lambda index: jobs[index].demand.nodes, reverse=True)
        self._full_node_fraction = self._area(self._full_node) / (total or 1)

    def initial(self) -> list[int]:
        return self.build(_DENSE if self._bound > _LONG_RUN * max(self._estimates, default=0) else _ROBUST)

    def build(self, weights: OrderingWeights) -> list[int]:
        """Spread each of four lists of jobs evenly between a start and an end time, and sort by start."""
        target_start = [0.0] * len(self.shares)
        full_node_end = self._bound * self._full_node_fraction
        whole = self._largest_first(self._whole, weights.whole_power)
        shared = self._largest_first(self._shared, weights.shared_power)
        non_scarce = sorted(self._non_scarce, key=self._areas.__getitem__, reverse=True)
        shared_end = full_node_end + (self._bound - full_node_end) * weights.shared_finish
        job_lists = [
            (self._full_node, 0.0, full_node_end),
            (whole, full_node_end, self._bound),
            (shared, full_node_end, shared_end),
            (non_scarce, full_node_end, shared_end),
        ]
        for job_list, clock, end in job_lists:
            pace = (end - clock) / (self._area(job_list) or 1)
            for index in job_list:
                latest_start = self._bound - weights.overrun_factor * self._estimates[index]
                target_start[index] = min(clock, latest_start)
                clock += self._areas[index] * pace
        others = whole + shared + non_scarce
        if self._one_node:
            # Full-node jobs delay the others equally wherever they go, and leave no gap if they go first.
            return self._full_node + sorted(others, key=target_start.__getitem__)
        return sorted(self._full_node + others, key=target_start.__getitem__)

    def _area(self, jobs: list[int]) -> float:
        return math.fsum(map(self._areas.__getitem__, jobs))

    def _largest_first(self, jobs: list[int], power: float) -> list[int]:
        return sorted(jobs, key=lambda i: self.shares[i] * self._estimates[i] ** power, reverse=True)


def _shares(jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> list[float]:
    """Return each job's share of the resource that is scarcest over the whole run."""
    gpu_sizes = [gpu.memory for node in nodes for gpu in node.gpus]
    shareable_bytes = shareable(max((size or 0 for size in gpu_sizes), default=0), cluster) or 1
    cpus, memory = sum(node.cpus for node in nodes) or 1, sum(node.memory for node in nodes) or 1

    def gpu_share(budget: int | None) -> float:
        return 1 if budget is None else min(max(budget / shareable_bytes, 1 / cluster.max_per_gpu), 1)

    def shares_by_resource(demands: Sequence[Demand]) -> list[list[float]]:
        return [
            [role.nodes * role.gpus / (len(gpu_sizes) or 1) * gpu_share(role.gpu_memory) for role in demands],
            [role.nodes * role.cpus / cpus for role in demands],
            [role.nodes * role.memory / memory for role in demands],
        ]

    resources = shares_by_resource([job.demand for job in jobs])
    for index, job in enumerate(jobs):
        if others := job.demand.other_roles:
            for shares, further in zip(resources, shares_by_resource(others), strict=True):
                shares[index] += sum(further)
    estimates = [job.estimate for job in jobs]
    return max(resources, key=lambda shares: sum(map(mul, shares, estimates)))
