"""The packer, run on estimates."""

import gc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

from matrixrun.core.events import Slot
from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.bound import lower_bound
from matrixrun.plan.demand import why_no_room
from matrixrun.plan.job import Job
from matrixrun.plan.search import Search


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """No schedule of these jobs ends before `lower_bound`. A packer that is given `jobs` follows `slots`."""

    slots: Mapping[str, Slot]
    makespan: float
    lower_bound: float
    jobs: Mapping[str, Job]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes no cycles, and looking for them walks every cell of a large run again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def schedule(jobs: Iterable[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> Schedule:
    """Every job must fit some node: see `why_unfit`. The order of jobs and of nodes does not matter."""
    jobs, nodes = sorted(jobs, key=attrgetter("key")), sorted(nodes, key=attrgetter("name"))
    for demand in {job.demand for job in jobs}:
        if reason := why_no_room(demand, nodes):
            key = next(job.key for job in jobs if job.demand == demand)
            raise ValueError(f"{key} cannot be scheduled: {reason}")
    bound = lower_bound(jobs, nodes, cluster)
    starts, makespan = Search(jobs, nodes, cluster, bound).best()
    return Schedule(
        slots={
            job.key: Slot(start=time, end=end, node=node, gpus=gpus) for job, time, end, node, gpus in starts
        },
        makespan=makespan,
        # The two add up the same estimates in different orders, so equal sums may differ in the last digit.
        lower_bound=makespan if math.isclose(bound, makespan, rel_tol=1e-9) else bound,
        jobs={start.job.key: start.job for start in starts},
    )
