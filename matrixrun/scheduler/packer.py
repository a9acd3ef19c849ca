"""Decides which jobs start now, and where. Both the planned schedule and the live run use it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.allocations import FreeResources, NodeAllocations
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import Job, Placement, QueuedJob
from matrixrun.scheduler.job_queue import Backlog

__all__ = ["Job", "Packer", "Placement"]


@dataclass
class _Reservation:
    """A node that is held for a job which keeps being overtaken.

    Another job may start on the node only if it should end by the deadline, or also fits `future`.
    """

    queued: QueuedJob
    # When the job should start. It is never postponed, so wrong estimates delay the job by one round at most.
    deadline: float
    future: NodeAllocations  # The node as it will be at the deadline, with the job started.


class Packer:
    """Starts jobs by priority, and backfills gaps with jobs that fit. The caller supplies the time."""

    def __init__(self, cluster: ClusterSettings) -> None:
        self._cluster = cluster
        self._backlog = Backlog()
        # Counting begins at the first call of `waiting`: a schedule never calls it, and hashing is slow.
        self._waiting: Counter[Demand] | None = None
        self._allocations: dict[str, NodeAllocations] = {}
        self._running: dict[str, tuple[NodeAllocations, QueuedJob]] = {}
        self._reservations: dict[NodeAllocations, _Reservation] = {}
        self._reserved_for: dict[QueuedJob, NodeAllocations] = {}
        self._dirty: set[NodeAllocations] = set()  # The nodes on which a job may have become able to start.

    def add(self, job: Job) -> None:
        if job.key in self._backlog or job.key in self._running:
            raise ValueError(f"{job.key} is already waiting or running")
        self._backlog.add(QueuedJob(job))
        if self._waiting is not None:
            self._waiting[job.demand] += 1

    def remove(self, key: str) -> None:
        """Withdraw a waiting job. Do nothing if it is not waiting."""
        if key in self._backlog:
            self._dequeue(key)

    def start_ready_jobs(self, now: float) -> list[Placement]:
        """Start every job that can start, and return where. `now` is in seconds, on any one clock."""
        if self._backlog.index_new_jobs():
            self._dirty.update(self._allocations.values())
        placements: list[Placement] = []
        while self._dirty and self._backlog:
            dirty, self._dirty = self._dirty, set()
            for allocations in sorted(dirty, key=_smallest_first) if len(dirty) > 1 else dirty:
                while choice := self._next_job(allocations, now):
                    placements.append(self._start(*choice, allocations, now))
        return placements

    def release(self, key: str) -> None:
        """Free a job's resources. Do nothing if it is not running, as after `drop_node`."""
        if found := self._running.pop(key, None):
            allocations, queued = found
            allocations.release(queued)
            self._dirty.add(allocations)
            if (reservation := self._reservations.get(allocations)) and queued in reservation.future.held:
                reservation.future.release(queued)

    def set_node(self, node: Node) -> None:
        """Add or update a node. Its running jobs are kept, even on GPUs that it has lost."""
        if allocations := self._allocations.get(node.name):
            allocations.set_node(node)
        else:
            allocations = self._allocations[node.name] = NodeAllocations(node, self._cluster)
        self._cancel_reservation(allocations)

    def drop_node(self, name: str) -> None:
        """Forget a node, its tags, and the jobs that ran on it."""
        if allocations := self._allocations.pop(name, None):
            self._cancel_reservation(allocations)
            self._dirty.discard(allocations)
            for queued in allocations.held:
                del self._running[queued.job.key]

    def add_node_tag(self, node: str, tag: str) -> None:
        """Add a tag to a node. A job runs only on a node that has every tag in its `demand.needs`."""
        if allocations := self._allocations.get(node):
            allocations.tags.add(tag)
            self._dirty.add(allocations)

    def set_foreign_memory(self, node: str, gpu: str, foreign: int) -> None:
        """Record how many bytes of a GPU are in use beyond the budgets of the jobs on it."""
        if (allocations := self._allocations.get(node)) and allocations.set_foreign_memory(
            gpu, max(foreign, 0)
        ):
            self._cancel_reservation(allocations)

    def neighbours(self, key: str) -> set[str]:
        """Return the running jobs that share a GPU with this one."""
        if key not in self._running:
            return set()
        allocations, queued = self._running[key]
        own_gpus = set(allocations.held[queued])
        sharing = {other.job.key for other, gpus in allocations.held.items() if not own_gpus.isdisjoint(gpus)}
        return sharing - {key}

    def waiting(self) -> Mapping[Demand, int]:
        """Return the number of waiting jobs for each demand."""
        if self._waiting is None:
            self._waiting = Counter(queued.job.demand for queued in self._backlog)
        return dict(self._waiting)

    def busy_gpus(self, node: str) -> set[str]:
        if allocations := self._allocations.get(node):
            return {allocations.ids[gpu] for gpus in allocations.held.values() for gpu in gpus}
        return set()

    def _next_job(self, allocations: NodeAllocations, now: float) -> tuple[QueuedJob, FreeResources] | None:
        """Return the job to start on this node, and the resources to choose its GPUs from."""
        free = allocations.free
        if allocations in self._reservations:
            return self._backfill(allocations, now)
        queued = self._backlog.find(free, allocations.tags, exhaustive=not allocations.held)
        if queued is None:
            return None
        if allocations.held and not self._backlog.is_first(queued):
            first = self._backlog.find(allocations.empty, allocations.tags)
            if first and first.priority < queued.priority and first not in self._reserved_for:
                first.overtaken += 1
                # A reservation idles a node, and most jobs find a place without one within one round.
                if first.overtaken > len(self._running):
                    self._reserve(first, now)
                    if allocations in self._reservations:
                        return self._backfill(allocations, now)
        return queued, free

    def _backfill(self, allocations: NodeAllocations, now: float) -> tuple[QueuedJob, FreeResources] | None:
        """Like `_next_job`, on a reserved node: the job that it is held for, or one that cannot delay it."""
        reservation = self._reservations[allocations]
        free, future = allocations.free, reservation.future
        if free.fits(reservation.queued):
            return reservation.queued, free
        blocking_ends = (queued.end for queued in allocations.held if queued not in future.held)
        reservation.deadline = min(reservation.deadline, max(blocking_ends, default=now))
        spare = free.intersection(future.free)
        short_job = self._backlog.find(free, allocations.tags, reservation.deadline - now)
        side_job = self._backlog.find(spare, allocations.tags)
        if side_job and (short_job is None or side_job.priority < short_job.priority):
            future.allocate(side_job, allocations.choose(side_job, spare))
            return side_job, spare
        return (short_job, free) if short_job else None

    def _reserve(self, queued: QueuedJob, now: float) -> None:
        """Reserve the node that should have room for this job first."""
        candidates = [
            (_plan_reservation(queued, allocations, now), allocations)
            for allocations in self._allocations.values()
            if allocations not in self._reservations
            and queued.job.demand.needs <= allocations.tags
            and allocations.empty.fits(queued)
        ]
        reservation, allocations = min(candidates, key=lambda pair: (pair[0].deadline, pair[1].name))
        self._reservations[allocations] = reservation
        self._reserved_for[queued] = allocations
        self._dirty.add(allocations)

    def _start(
        self, queued: QueuedJob, free: FreeResources, allocations: NodeAllocations, now: float
    ) -> Placement:
        key, gpus, ids = queued.job.key, allocations.choose(queued, free), allocations.ids
        self._dequeue(key)
        queued.end = now + queued.estimate
        allocations.allocate(queued, gpus)
        self._running[key] = (allocations, queued)
        return Placement(key, allocations.name, tuple([ids[gpu] for gpu in gpus]))

    def _dequeue(self, key: str) -> None:
        queued = self._backlog.remove(key)
        if self._waiting is not None and (remaining := self._waiting.pop(queued.job.demand) - 1):
            self._waiting[queued.job.demand] = remaining
        if queued in self._reserved_for:
            self._cancel_reservation(self._reserved_for[queued])

    def _cancel_reservation(self, allocations: NodeAllocations) -> None:
        """Cancel the node's reservation. A job that still needs one gets it before the next backfill."""
        if reservation := self._reservations.pop(allocations, None):
            del self._reserved_for[reservation.queued]
        self._dirty.add(allocations)


def _plan_reservation(queued: QueuedJob, allocations: NodeAllocations, now: float) -> _Reservation:
    """Work out when the job would fit on this node, if the running jobs end as estimated."""
    future, deadline = allocations.copy(), now
    for running in sorted(allocations.held, key=attrgetter("end", "priority")):
        if future.free.fits(queued):
            break
        future.release(running)
        deadline = max(deadline, running.end)
    future.allocate(queued, future.choose(queued, future.free))
    return _Reservation(queued, deadline, future)


def _smallest_first(allocations: NodeAllocations) -> tuple[int, int, int, str]:
    """Sort key that fills small nodes first, which leaves large ones for the jobs that need them."""
    return (sum(allocations.empty.whole), allocations.empty.cores, allocations.empty.memory, allocations.name)
