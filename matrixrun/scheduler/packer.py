"""Decides which jobs start now, and where. Both the planned schedule and the live run use it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.allocations import FreeResources, NodeAllocations
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import Job, Placement, QueuedJob
from matrixrun.scheduler.job_queue import Backlog
from matrixrun.scheduler.parts import Allocation, place_parts
from matrixrun.scheduler.reservations import Reservation, plan_reservation

_Placed = Sequence[tuple[QueuedJob, NodeAllocations, list[int]]]  # Each part, with its node and GPUs.


class Packer:
    """Starts jobs by priority, and backfills gaps with jobs that fit. The caller supplies the time.

    All parts of a job start together, and hold their resources until the job is released.
    """

    def __init__(self, cluster: ClusterSettings) -> None:
        self._cluster = cluster
        self._backlog = Backlog()
        # Counting begins at the first call of `waiting`: a schedule never calls it, and hashing is slow.
        self._waiting: Counter[Demand] | None = None
        self._allocations: dict[str, NodeAllocations] = {}
        self._running: dict[str, _Placed] = {}
        self._reservations: dict[NodeAllocations, Reservation] = {}
        self._reserved_for: dict[QueuedJob, Reservation] = {}
        self._dirty: set[NodeAllocations] = set()  # The nodes on which a job may have become able to start.
        self._now = 0.0
        # To place a job of several parts looks at every node, so these two remember the answers.
        self._blocked: set[QueuedJob] = set()  # The jobs that have found no room in this pass over the nodes.
        self._fits_idle: dict[Demand, bool] = {}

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
        self._now = now
        while self._dirty and self._backlog:
            dirty, self._dirty = self._dirty, set()
            self._blocked.clear()
            for allocations in sorted(dirty, key=_smallest_first) if len(dirty) > 1 else dirty:
                while choice := self._next_job(allocations):
                    placements.append(self._start(*choice, allocations))
        return placements

    def release(self, key: str) -> None:
        """Free a job's resources. Do nothing if it is not running, as after `drop_node`."""
        for part, allocations, _ in self._running.pop(key, ()):
            allocations.release(part)
            self._dirty.add(allocations)
            if reservation := self._reservations.get(allocations):
                future = reservation.futures[allocations]
                if part in future.held:
                    future.release(part)

    def set_node(self, node: Node) -> None:
        """Add or update a node. Its running jobs are kept, even on GPUs that it has lost."""
        if allocations := self._allocations.get(node.name):
            allocations.set_node(node)
        else:
            allocations = self._allocations[node.name] = NodeAllocations(node, self._cluster)
        self._on_node_changed(allocations)

    def drop_node(self, name: str) -> None:
        """Forget a node, its tags, and the parts that ran on it. Parts on other nodes run until released."""
        if allocations := self._allocations.pop(name, None):
            self._on_node_changed(allocations)
            self._dirty.discard(allocations)
            for key in {part.job.key for part in allocations.held}:
                if others := [placed for placed in self._running.pop(key) if placed[1] is not allocations]:
                    self._running[key] = others

    def add_node_tag(self, node: str, tag: str) -> None:
        """Add a tag to a node. A job runs only on a node that has every tag in its `demand.tags`."""
        if allocations := self._allocations.get(node):
            allocations.tags.add(tag)
            self._fits_idle.clear()
            self._dirty.add(allocations)

    def set_foreign_memory(self, node: str, gpu: str, foreign: int) -> None:
        """Record how many bytes of a GPU are in use beyond the budgets of the jobs on it."""
        if (allocations := self._allocations.get(node)) and allocations.set_foreign_memory(
            gpu, max(foreign, 0)
        ):
            self._on_node_changed(allocations)

    def neighbours(self, key: str) -> set[str]:
        """Return the running jobs that share a GPU with this one."""
        sharing = {
            other.job.key
            for _, allocations, own_gpus in self._running.get(key, ())
            for other, gpus in allocations.held.items()
            if not set(own_gpus).isdisjoint(gpus)
        }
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

    def _next_job(self, allocations: NodeAllocations) -> tuple[QueuedJob, FreeResources] | None:
        """Return the job to start now that this node has room, and the resources to choose its GPUs from."""
        free = allocations.free
        if allocations in self._reservations:
            return self._backfill(allocations)
        queued = self._backlog.find(free, allocations.tags, self._can_start, exhaustive=not allocations.held)
        if queued is None:
            return None
        if not self._backlog.is_first(queued):
            first = self._backlog.find(allocations.empty, allocations.tags, self._can_ever_start)
            if first and first.priority < queued.priority and first not in self._reserved_for:
                first.overtaken += 1
                # A reservation idles nodes, and most jobs find a place without one within one round.
                if first.overtaken > len(self._running) and self._reserve(first):
                    return self._next_job(allocations)
        return queued, free

    def _backfill(self, allocations: NodeAllocations) -> tuple[QueuedJob, FreeResources] | None:
        """Like `_next_job`, on a reserved node: the job that it is held for, or one that cannot delay it."""
        reservation, free, tags = self._reservations[allocations], allocations.free, allocations.tags
        reserved = reservation.queued
        if self._can_start(reserved) if reserved.others else free.fits(reserved):
            return reserved, free
        reservation.advance_deadline(self._now)
        spare = free.intersection(reservation.futures[allocations].free)
        short_job = self._backlog.find(free, tags, self._can_start, reservation.deadline - self._now)
        side_job = self._backlog.find(spare, tags, self._can_start)
        if side_job and (short_job is None or side_job.priority < short_job.priority):
            return side_job, spare
        return (short_job, free) if short_job else None

    def _place(self, queued: QueuedJob) -> list[Allocation] | None:
        """Find room for all parts of a job now, without delaying a job that has a reservation."""
        limits = {
            allocations: reservation.futures[allocations]
            for allocations, reservation in self._reservations.items()
            if reservation.is_outlasted_by(queued, self._now)
        }
        return place_parts(queued.parts, self._allocations.values(), limits)

    def _can_start(self, queued: QueuedJob) -> bool:
        if queued not in self._blocked and self._place(queued) is None:
            self._blocked.add(queued)
        return queued not in self._blocked

    def _can_ever_start(self, queued: QueuedJob) -> bool:
        demand = queued.job.demand
        if demand not in self._fits_idle:
            self._fits_idle[demand] = bool(plan_reservation(queued, self._allocations.values(), self._now))
        return self._fits_idle[demand]

    def _reserve(self, queued: QueuedJob) -> bool:
        """Reserve the nodes that should have room for this job first. Return whether there were enough."""
        nodes = self._allocations.values()
        reservation = plan_reservation(queued, [n for n in nodes if n not in self._reservations], self._now)
        if reservation is None:
            # Later jobs could otherwise keep one of its nodes reserved for ever, by taking turns.
            earlier = {
                n for n, other in self._reservations.items() if other.queued.priority < queued.priority
            }
            reservation = plan_reservation(queued, [n for n in nodes if n not in earlier], self._now)
        if reservation is None:
            return False
        for allocations in reservation.futures:
            self._cancel_reservation(allocations)
            self._reservations[allocations] = reservation
        self._reserved_for[queued] = reservation
        self._blocked.clear()
        return True

    def _start(self, queued: QueuedJob, free: FreeResources, allocations: NodeAllocations) -> Placement:
        key, now = queued.job.key, self._now
        placed: _Placed | None
        placed = (
            self._place(queued)
            if queued.others
            else [(queued, allocations, allocations.choose(queued, free))]
        )
        assert placed is not None, "`_can_start` has just found room for it"
        self._dequeue(key)
        self._running[key] = placed
        places = []
        for part, node, gpus in placed:
            part.end = now + queued.estimate
            node.allocate(part, gpus)
            if (reservation := self._reservations.get(node)) and reservation.is_outlasted_by(queued, now):
                reservation.futures[node].allocate(part, gpus)
            places.append((node.name, tuple([node.ids[gpu] for gpu in gpus])))
        return Placement(key, tuple(places))

    def _dequeue(self, key: str) -> None:
        queued = self._backlog.remove(key)
        if self._waiting is not None and (remaining := self._waiting.pop(queued.job.demand) - 1):
            self._waiting[queued.job.demand] = remaining
        if queued in self._reserved_for:
            self._cancel_reservation(next(iter(self._reserved_for[queued].futures)))

    def _on_node_changed(self, allocations: NodeAllocations) -> None:
        self._fits_idle.clear()
        self._cancel_reservation(allocations)

    def _cancel_reservation(self, allocations: NodeAllocations) -> None:
        """Cancel the node's reservation. A job that still needs one gets it before the next backfill."""
        self._dirty.add(allocations)
        if reservation := self._reservations.get(allocations):
            del self._reserved_for[reservation.queued]
            for node in reservation.futures:
                del self._reservations[node]
            self._dirty.update(reservation.futures)


def _smallest_first(allocations: NodeAllocations) -> tuple[int, int, int, str]:
    """Sort key that fills small nodes first, which leaves large ones for the jobs that need them."""
    return (sum(allocations.empty.whole), allocations.empty.cores, allocations.empty.memory, allocations.name)
