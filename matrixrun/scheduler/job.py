"""The packer's input (jobs) and output (placements)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from matrixrun.scheduler.demand import Demand


@dataclass(frozen=True, slots=True)
class Job:
    """A cell, reduced to what the packer needs."""

    key: str
    demand: Demand
    estimate: float  # In seconds.
    # Jobs start in order of rank, lowest first. Unranked jobs follow, by most GPUs and then longest.
    rank: float | None = None
    urgent: bool = False  # Asks `schedule` for an early rank. The packer itself ignores it.
    turns: str | None = None  # The name of a group whose jobs run one at a time, on the same GPUs.


class Placement(NamedTuple):
    """The node and the GPUs on which a job starts."""

    key: str
    node: str
    gpus: tuple[str, ...]


class QueuedJob:
    """A job inside the packer. Its amounts are integers, so allocating and releasing it never drifts."""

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
        self.gpu_bytes = demand.gpu_bytes  # Per GPU: the budget if it shares, else the smallest card.
        self.cores = to_microcores(demand.cpus)
        self.memory = demand.memory
        rank = math.inf if job.rank is None else job.rank
        # Lower goes first. The key breaks ties, so the order in which jobs are added never matters.
        self.priority = (rank, self.shares, -demand.gpus, -job.estimate, job.key)
        self.overtaken = 0  # How many jobs of lower priority have started ahead of it.
        self.end = math.inf  # The expected end, once it has started.


def to_microcores(cpus: float) -> int:
    """Convert cores to millionths of a core, rounding down so that three thirds fit in one core."""
    return int(cpus * 1_000_000 + 1e-3)  # The 1e-3 keeps 0.29 from becoming 0.289999.
