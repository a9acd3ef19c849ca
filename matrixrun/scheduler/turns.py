"""Runs a group of jobs one at a time, on the same GPUs, in the order AB, BA, AB.

Such jobs have their timings compared, or share an engine.

The packer sees such a group as one job. The group keeps its place between the attempts, so that nothing else
runs on those GPUs until all have ended.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import Job, Place, Placement
from matrixrun.scheduler.packer import Packer
from matrixrun.scheduler.simulation import JobStart

_IN_ORDER = attrgetter("order", "key")
_NO_DEMAND = Demand(gpus=0, gpu_memory=None, cpus=0, memory=0)


def combined_demand(demands: Sequence[Demand]) -> Demand:
    """Return the least demand that meets each of these. It takes its GPUs whole if one of them does.

    Their first roles take turns in one set of places, their second roles in another, and so on.
    """
    by_demand = [demand.roles for demand in demands]
    longest = max(by_demand, key=len)
    return Demand.of_roles(
        [
            _combined_role(named.role, [roles[index] for roles in by_demand if index < len(roles)])
            for index, named in enumerate(longest)
        ]
    )


def _combined_role(name: str, demands: Sequence[Demand]) -> Demand:
    gpu_bytes, shares = max(each.gpu_bytes for each in demands), all(each.gpu_memory for each in demands)
    return Demand(
        gpus=max(demand.gpus for demand in demands),
        gpu_memory=gpu_bytes if shares else None,
        cpus=max(demand.cpus for demand in demands),
        memory=max(demand.memory for demand in demands),
        needs=frozenset().union(*(demand.needs for demand in demands)),
        min_card=0 if shares else gpu_bytes,
        gpu_type=next(filter(None, (demand.gpu_type for demand in demands)), None),
        role=name,
        nodes=max(demand.nodes for demand in demands),
    )


def group_job(name: str, members: Sequence[Job]) -> Job:
    return Job(
        name,
        combined_demand([job.demand for job in members]),
        sum(job.estimate for job in members),
        rank=min((job.rank for job in members if job.rank is not None), default=None),
        urgent=any(job.urgent for job in members),
    )


def split_start(group: JobStart, members: Iterable[Job]) -> Iterator[JobStart]:
    """Give each member the group's rank, and a share of its time, which stands for all of its turns."""
    time = group.time
    for job in sorted(members, key=_IN_ORDER):
        places = _member_places(job, group.job.demand, group.places)
        yield JobStart(replace(job, rank=group.job.rank), time, time + job.estimate, places)
        time += job.estimate


def _member_places(job: Job, held: Demand, places: Sequence[Place]) -> tuple[Place, ...]:
    """Return what a member uses of its group's places: for each role, the first nodes and GPUs."""
    own: list[Place] = []
    for role, held_role in zip(job.demand.roles, held.roles, strict=False):
        own += [(node, gpus[: role.gpus]) for node, gpus in places[: role.nodes]]
        places = places[held_role.nodes :]
    return tuple(own)


@dataclass(eq=False)
class _Group:
    name: str
    jobs: dict[str, Job] = field(default_factory=dict)  # The latest job of each member, by key.
    waiting: set[str] = field(default_factory=set)
    turns_taken: Counter[str] = field(default_factory=Counter)
    running: str | None = None
    places: tuple[Place, ...] = ()
    demand: Demand = _NO_DEMAND  # What the group last queued for, and so what its place meets.


class TurnTakingPacker(Packer):
    """A packer that lets the jobs with the same `turns` take turns.

    `is_due` says whether a job that is neither waiting nor running is about to be added again.
    """

    def __init__(self, cluster: ClusterSettings, is_due: Callable[[str], bool]) -> None:
        super().__init__(cluster)
        self._is_due = is_due
        self._groups: dict[str, _Group] = {}  # By name.
        self._group_of: dict[str, _Group] = {}  # By the key of a member.
        self._unsettled: dict[_Group, None] = {}  # Those that changed, or hold a place with nothing running.

    def add(self, job: Job) -> None:
        if job.turns is None:
            super().add(job)
            return
        group = self._group_of[job.key] = self._groups.setdefault(job.turns, _Group(job.turns))
        group.jobs[job.key] = job
        group.waiting.add(job.key)
        self._unsettled[group] = None

    def remove(self, key: str) -> None:
        if group := self._group_of.get(key):
            group.waiting.discard(key)
            self._unsettled[group] = None
        else:
            super().remove(key)

    def release(self, key: str) -> None:
        if group := self._group_of.get(key):
            group.running = None
            self._unsettled[group] = None
        else:
            super().release(key)

    def start_ready_jobs(self, now: float) -> list[Placement]:
        unsettled, self._unsettled = self._unsettled, {}
        placements = [turn for group in unsettled if (turn := self._settle(group))]
        for placement in super().start_ready_jobs(now):
            if group := self._groups.get(placement.key):
                group.places = placement.places
                placements.append(self.start_turn(_due(group)[0]))
            else:
                placements.append(placement)
        return placements

    def neighbours(self, key: str) -> set[str]:
        group = self._group_of.get(key)
        names = super().neighbours(group.name if group else key)
        return set(
            filter(None, (self._groups[name].running if name in self._groups else name for name in names))
        )

    def next_turns(self, key: str) -> list[str]:
        """Return the jobs that may take the place of this running one, the most due first."""
        group = self._group_of[key]
        return _due(group) if group.running == key and self._has_usable_place(group) else []

    def start_turn(self, key: str) -> Placement:
        """Start a waiting member in its group's place, instead of any member that is running there."""
        group = self._group_of[key]
        group.running = key
        group.waiting.remove(key)
        group.turns_taken[key] += 1
        return Placement(key, _member_places(group.jobs[key], group.demand, group.places))

    def _settle(self, group: _Group) -> Placement | None:
        """Start the group's next turn in its place, or else give the place up and queue for a new one."""
        if group.running:
            return None
        if self._has_usable_place(group):
            if group.waiting:
                return self.start_turn(_due(group)[0])
            if any(map(self._is_due, group.jobs)):
                self._unsettled[group] = None
                return None
        super().release(group.name)
        super().remove(group.name)
        if group.waiting:
            job = group_job(group.name, [group.jobs[key] for key in sorted(group.waiting)])
            group.demand = job.demand
            super().add(job)
        return None

    def _has_usable_place(self, group: _Group) -> bool:
        """Whether the place suits every waiting member. Its node or a GPU may have been lost since."""
        if group.name not in self._running:
            return False
        placed = self._running[group.name]
        if len(placed) < group.demand.part_count:
            return False
        tags: dict[str, frozenset[str]] = {}  # Those that all nodes of a role have.
        for part, allocations, _ in placed:
            role = part.job.demand.role
            tags[role] = tags.get(role, frozenset(allocations.tags)) & allocations.tags
        held = Demand.of_roles([replace(role, needs=tags[role.role]) for role in group.demand.roles])
        if combined_demand([held, *(group.jobs[key].demand for key in group.waiting)]) != held:
            return False
        return all(
            (node.empty.shared if part.shares else node.empty.whole)[gpu] >= part.gpu_bytes
            for part, node, gpus in placed
            for gpu in gpus
        )


def _due(group: _Group) -> list[str]:
    """Return the waiting members that have had the fewest turns, in order."""
    fewest = min((group.turns_taken[key] for key in group.waiting), default=0)
    jobs = [group.jobs[key] for key in group.waiting if group.turns_taken[key] == fewest]
    # Reversing the order in every other round cancels a steady drift of the machine.
    return [job.key for job in sorted(jobs, key=_IN_ORDER, reverse=fewest % 2 == 1)]
