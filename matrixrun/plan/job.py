"""What the packer is given, and what it answers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from matrixrun.plan.demand import Demand


@dataclass(frozen=True, slots=True)
class Job:
    """A cell as the packer sees it. `estimate` is in seconds.

    Jobs are served by `rank`, lowest first. Those without one follow, widest and then longest first.
    `urgent` asks `schedule` for an early rank; the packer itself does not read it.
    """

    key: str
    demand: Demand
    estimate: float
    rank: float | None = None
    urgent: bool = False


class Placement(NamedTuple):
    key: str
    node: str
    gpus: tuple[str, ...]


class Claim:
    """A job in whole numbers, so that booking and releasing it any number of times leaves no drift.

    `gpu_bytes` is what each of its GPUs must offer: the budget if it shares, else the size of the card.
    """

    __slots__ = (
        "cores",
        "end",
        "estimate",
        "gpu_bytes",
        "gpus",
        "job",
        "memory",
        "overtaken",
        "priority",
        "shares",
    )

    def __init__(self, job: Job) -> None:
        demand = job.demand
        self.job = job
        self.estimate = job.estimate
        self.gpus = demand.gpus
        self.shares = demand.gpu_memory is not None and demand.gpus > 0
        self.gpu_bytes = demand.gpu_bytes
        self.cores = cores_of(demand.cpus)
        self.memory = demand.memory
        rank = math.inf if job.rank is None else job.rank
        # The key settles ties, so the order in which jobs are added never matters.
        self.priority = (rank, self.shares, -demand.gpus, -job.estimate, job.key)
        self.overtaken = 0
        self.end = math.inf


CORE = 1_000_000
# Rounding is down, so that three thirds fit a core; this keeps 0.29 from becoming 0.289999.
_SLACK = 1e-3


def cores_of(cpus: float) -> int:
    return int(cpus * CORE + _SLACK)
