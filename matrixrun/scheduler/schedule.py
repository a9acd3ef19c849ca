"""Plans a run: which job starts when and where, if all estimates hold."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from matrixrun.core.events import Slot
from matrixrun.core.garbage import gc_paused
from matrixrun.core.machine import Node
from matrixrun.core.parts import MAIN_ROLE
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.job import Job, name_parts
from matrixrun.scheduler.lower_bound import lower_bound
from matrixrun.scheduler.optimizer import OrderOptimizer
from matrixrun.scheduler.parts import why_unplaceable
from matrixrun.scheduler.simulation import JobStart
from matrixrun.scheduler.turns import group_job, split_start


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The planned slot of each job, by key."""

    slots: Mapping[str, Slot]
    makespan: float
    lower_bound: float  # No schedule of these jobs can end earlier.
    jobs: Mapping[str, Job]  # The jobs with their ranks. A packer that is given them reproduces `slots`.


@gc_paused()
def schedule(jobs: Iterable[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> Schedule:
    """Plan the jobs, each of which must fit the nodes. The order of the jobs and nodes does not matter."""
    jobs, nodes = sorted(jobs, key=attrgetter("key")), sorted(nodes, key=attrgetter("name"))
    for demand in {job.demand for job in jobs}:
        if reason := why_unplaceable(demand, nodes, cluster):
            key = next(job.key for job in jobs if job.demand == demand)
            raise ValueError(f"{key} cannot be scheduled: {reason}")
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        if job.turns:
            groups.setdefault(job.turns, []).append(job)
    jobs = [job for job in jobs if not job.turns] + [group_job(*group) for group in groups.items()]
    bound = lower_bound(jobs, nodes, cluster)
    starts, makespan = OrderOptimizer(jobs, nodes, cluster, bound).optimize()
    by_key = {start.job.key: start for start in starts}
    for name, members in groups.items():
        by_key |= {start.job.key: start for start in split_start(by_key.pop(name), members)}
    return Schedule(
        slots={key: _slot(start) for key, start in by_key.items()},
        makespan=makespan,
        # Both add the same estimates in different orders, so equal sums may differ in the last digit.
        lower_bound=makespan if math.isclose(bound, makespan, rel_tol=1e-9) else bound,
        jobs={key: start.job for key, start in by_key.items()},
    )


def _slot(start: JobStart) -> Slot:
    job, time, end, places = start
    node, gpus = places[0]
    parts = name_parts(job.demand, places) if len(places) > 1 or job.demand.role != MAIN_ROLE else ()
    return Slot(start=time, end=end, node=node, gpus=gpus, parts=parts)
