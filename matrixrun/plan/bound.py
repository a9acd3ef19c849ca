"""A time that no schedule can beat."""

from collections.abc import Sequence

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.job import Job


def lower_bound(jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> float:
    gpus, cpus = sum(len(node.gpus) for node in nodes), sum(node.cpus for node in nodes)
    whole = sum(job.estimate * job.demand.gpus for job in jobs if job.demand.gpu_memory is None)
    cores = sum(job.estimate * job.demand.cpus for job in jobs)
    return max([whole / (gpus or 1), cores / (cpus or 1), *(job.estimate for job in jobs)])
