"""Runs the packer on a simulated clock."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.packer import Job, Packer


class JobStart(NamedTuple):
    """When and where one job ran in a simulation."""

    job: Job
    time: float
    end: float
    node: str
    gpus: tuple[str, ...]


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
    tags = frozenset().union(*{job.demand.needs for job in by_key.values()})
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
        for key, node_name, gpus in packer.start_ready_jobs(now):
            job = by_key[key]
            end = now + (actual[key] if actual else job.estimate)
            starts.append(JobStart(job, now, end, node_name, gpus))
            heapq.heappush(ends, (end, key))
        if not ends:
            break
        now = ends[0][0]
        while ends and ends[0][0] == now:
            packer.release(heapq.heappop(ends)[1])
    assert len(starts) == len(by_key), "each job fits some node, and an idle node takes any job that it fits"
    return Simulation(starts, now)
