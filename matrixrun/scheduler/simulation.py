"""Runs the packer on a simulated clock."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.job import Job, Place
from matrixrun.scheduler.packer import Packer


class JobStart(NamedTuple):
    """When and where one job ran in a simulation."""

    job: Job
    time: float
    end: float
    places: tuple[Place, ...]  # One for each part.


class Simulation(NamedTuple):
    """The result of a simulation, with its starts in chronological order."""

    starts: list[JobStart]
    makespan: float


def simulate(
    jobs: Iterable[Job],
    nodes: Sequence[Node],
    cluster: ClusterSettings,
    actual: Mapping[str, float] | None = None,
) -> Simulation:
    """Run all jobs, each for its `actual` seconds or else its estimate. Every node has every tag."""
    packer, by_key = Packer(cluster), {job.key: job for job in jobs}
    needs = {job.demand.needs for job in by_key.values()}
    needs.update(role.needs for job in by_key.values() for role in job.demand.other_roles)
    tags = frozenset().union(*needs)
    for node in nodes:
        packer.set_node(node)
        for tag in tags:
            packer.add_node_tag(node.name, tag)
    for job in by_key.values():
        packer.add(job)
    starts: list[JobStart] = []
    ends: list[tuple[float, str]] = []
    now = 0.0
    while True:
        for key, places in packer.start_ready_jobs(now):
            job = by_key[key]
            end = now + (actual[key] if actual else job.estimate)
            starts.append(JobStart(job, now, end, places))
            heapq.heappush(ends, (end, key))
        if not ends:
            break
        now = ends[0][0]
        while ends and ends[0][0] == now:
            packer.release(heapq.heappop(ends)[1])
    assert len(starts) == len(by_key), "each job fits the nodes, and idle nodes take any job that fits"
    return Simulation(starts, now)
