"""The packer's input (jobs) and output (placements)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from matrixrun.core.parts import Part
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
    engine: str | None = None  # Equal for the jobs of such a group that can use one engine.
    order: int = 0  # Within such a group. The key breaks ties.


Place = tuple[str, tuple[str, ...]]  # A node's name, and the ids of GPUs on it.


class Placement(NamedTuple):
    """Where a job starts. `node` and `gpus` are those of its first part."""

    key: str
    places: tuple[Place, ...]  # One for each part.

    @property
    def node(self) -> str:
        return self.places[0][0]

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.places[0][1]


def name_parts(demand: Demand, places: Iterable[Place]) -> tuple[Part, ...]:
    """Give each of a job's places its role and its rank."""
    names = [(role.role, rank) for role in demand.roles for rank in range(role.nodes)]
    return tuple(
        Part(role=role, rank=rank, node=node, gpus=gpus)
        for (role, rank), (node, gpus) in zip(names, places, strict=True)
    )


class QueuedJob:
    """A job inside the packer, with the amounts of its first part. Each of `others` stands for one more part.

    The amounts are integers, so allocating and releasing them never drifts.
    """

    __slots__ = (
        "cores",
        "end",
        "estimate",
        "gpu_bytes",
        "gpus",
        "job",
        "memory",
        "others",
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
        self.others: tuple[QueuedJob, ...] = ()
        gpus = demand.gpus
        if demand.nodes > 1 or demand.other_roles:
            self.others = tuple(QueuedJob(Job(job.key, part, job.estimate)) for part in demand.parts[1:])
            gpus = demand.total_gpus
        rank = math.inf if job.rank is None else job.rank
        # Lower goes first. The key breaks ties, so the order in which jobs are added never matters.
        self.priority = (rank, self.shares, -gpus, -job.estimate, job.key)
        self.overtaken = 0  # How many jobs of lower priority have started ahead of it.
        self.end = math.inf  # The expected end, once it has started.

    @property
    def parts(self) -> "tuple[QueuedJob, ...]":
        return (self, *self.others)


def to_microcores(cpus: float) -> int:
    """Convert cores to millionths of a core, rounding down so that three thirds fit in one core."""
    return int(cpus * 1_000_000 + 1e-3)  # The 1e-3 keeps 0.29 from becoming 0.289999.
