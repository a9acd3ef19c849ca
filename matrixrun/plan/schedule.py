"""The packer, run on estimates."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from matrixrun.core.events import Slot
from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.bound import lower_bound
from matrixrun.plan.packer import Job, Packer


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """No schedule of these jobs ends before `lower_bound`. A packer that is given `jobs` follows `slots`."""

    slots: Mapping[str, Slot]
    makespan: float
    lower_bound: float
    jobs: Mapping[str, Job]


def schedule(jobs: Iterable[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> Schedule:
    """Every job must fit some node: see `why_unfit`."""
    by_key = {job.key: job for job in jobs}
    packer = Packer(cluster)
    tags = {tag for job in by_key.values() for tag in job.demand.needs}
    for node in nodes:
        packer.set_node(node)
        for tag in tags:
            packer.provide(node.name, tag)
    for job in by_key.values():
        packer.add(job)
    slots: dict[str, Slot] = {}
    ends: list[tuple[float, str]] = []
    now = 0.0
    while True:
        for key, name, gpus in packer.take(now):
            slots[key] = Slot(start=now, end=now + by_key[key].estimate, node=name, gpus=gpus)
            heapq.heappush(ends, (slots[key].end, key))
        if not ends:
            break
        now = ends[0][0]
        while ends and ends[0][0] == now:
            packer.release(heapq.heappop(ends)[1])
    bound = lower_bound(list(by_key.values()), nodes, cluster)
    return Schedule(slots=slots, makespan=now, lower_bound=bound, jobs=by_key)
