"""Plans which nodes to hold for a job that keeps being overtaken, and until when."""

from collections.abc import Iterable
from dataclasses import dataclass

from matrixrun.scheduler.allocations import NodeAllocations
from matrixrun.scheduler.job import QueuedJob
from matrixrun.scheduler.parts import place_parts


@dataclass
class Reservation:
    """The nodes that are held for a job.

    Another job may start on one of them only if it should end by the deadline, or also fits `futures`.
    """

    queued: QueuedJob
    # When the job should start. It is never postponed, so wrong estimates delay the job by one round at most.
    deadline: float
    futures: dict[NodeAllocations, NodeAllocations]  # Each node as it will be then, with the job started.

    def advance_deadline(self, now: float) -> None:
        """Bring the deadline forward, if the jobs that stood in the way have ended early."""
        blocking_ends = (
            part.end for node, future in self.futures.items() for part in node.held if part not in future.held
        )
        self.deadline = min(self.deadline, max(blocking_ends, default=now))

    def is_outlasted_by(self, queued: QueuedJob, now: float) -> bool:
        return queued is not self.queued and queued.estimate > self.deadline - now


def plan_reservation(queued: QueuedJob, nodes: Iterable[NodeAllocations], now: float) -> Reservation | None:
    """Work out when and where the job would fit first, if the running jobs end as estimated.

    Return None if these nodes could not hold it even when idle.
    """
    parts = queued.parts
    originals = {
        node.copy(): node
        for node in nodes
        if any(part.job.demand.tags <= node.tags and node.empty.fits(part) for part in parts)
    }
    running = [(part, future) for future in originals for part in future.held]
    running.sort(key=lambda pair: (pair[0].end, pair[0].priority, pair[1].name), reverse=True)
    with_room = {future for future in originals if any(map(future.free.fits, parts))}
    deadline, placed = now, place_parts(parts, with_room, {})
    while placed is None:
        if not running:
            return None
        ended, future = running.pop()
        future.release(ended)
        deadline = max(deadline, ended.end)
        if any(map(future.free.fits, parts)):
            with_room.add(future)
            placed = place_parts(parts, with_room, {})
    for part, future, gpus in placed:
        future.allocate(part, gpus)
    return Reservation(queued, deadline, {originals[future]: future for _, future, _ in placed})
