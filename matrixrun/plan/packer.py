"""Decides what starts now, and where. The schedule and the live run both use it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.backlog import Backlog
from matrixrun.plan.demand import Demand
from matrixrun.plan.job import Claim, Job, Placement
from matrixrun.plan.ledger import Ledger, Room

__all__ = ["Job", "Packer", "Placement"]


@dataclass
class _Reservation:
    """A node's promise to a job that keeps being overtaken.

    `later` is the node as it will be at `until`, with that job started. Another job may start there only
    if it should end by then, or fits `later` too. `until` never moves back, so wrong estimates can
    delay the promise by one round of jobs but not for ever.
    """

    claim: Claim
    until: float
    later: Ledger


class Packer:
    """Serves jobs by priority, and fills the gaps with those that fit. It reads no clock: `take` is told."""

    def __init__(self, cluster: ClusterSettings) -> None:
        self._cluster = cluster
        self._backlog = Backlog()
        # Counted from the first call of `waiting`: a schedule never asks, and hashing demands is slow.
        self._waiting: Counter[Demand] | None = None
        self._ledgers: dict[str, Ledger] = {}
        self._running: dict[str, tuple[Ledger, Claim]] = {}
        self._reservations: dict[Ledger, _Reservation] = {}
        self._promised: dict[Claim, Ledger] = {}
        self._changed: set[Ledger] = set()

    def add(self, job: Job) -> None:
        if job.key in self._backlog or job.key in self._running:
            raise ValueError(f"{job.key} is already waiting or running")
        self._backlog.add(Claim(job))
        if self._waiting is not None:
            self._waiting[job.demand] += 1

    def remove(self, key: str) -> None:
        """Withdraw a waiting job. Harmless if it is not waiting."""
        if key in self._backlog:
            self._stop_waiting(key)

    def take(self, now: float) -> list[Placement]:
        """Start all that can start. `now` is in seconds, on any one clock."""
        if self._backlog.settle():
            self._changed.update(self._ledgers.values())
        placements: list[Placement] = []
        while self._changed and self._backlog:
            changed, self._changed = self._changed, set()
            for ledger in sorted(changed, key=_smallest_first) if len(changed) > 1 else changed:
                while choice := self._next_on(ledger, now):
                    placements.append(self._start(*choice, ledger, now))
        return placements

    def release(self, key: str) -> None:
        """Free what a job held. Harmless if it is not running, as after `drop_node`."""
        if found := self._running.pop(key, None):
            ledger, claim = found
            ledger.release(claim)
            self._changed.add(ledger)
            if (reservation := self._reservations.get(ledger)) and claim in reservation.later.held:
                reservation.later.release(claim)

    def set_node(self, node: Node) -> None:
        """Add a node, or say what it has now. Its running jobs are kept, on GPUs that it lost too."""
        if ledger := self._ledgers.get(node.name):
            ledger.describe(node)
        else:
            ledger = self._ledgers[node.name] = Ledger(node, self._cluster)
        self._reconsider(ledger)

    def drop_node(self, name: str) -> None:
        """Forget a node, what it provided, and the jobs that ran on it."""
        if ledger := self._ledgers.pop(name, None):
            self._reconsider(ledger)
            self._changed.discard(ledger)
            for claim in ledger.held:
                del self._running[claim.job.key]

    def provide(self, node: str, tag: str) -> None:
        """A job goes only to a node that provides all of its `demand.needs`."""
        if ledger := self._ledgers.get(node):
            ledger.tags.add(tag)
            self._changed.add(ledger)

    def limit(self, node: str, gpu: str, foreign: int) -> None:
        """Say how many bytes of a GPU are in use beyond the budgets of the jobs on it."""
        if (ledger := self._ledgers.get(node)) and ledger.limit(gpu, max(foreign, 0)):
            self._reconsider(ledger)

    def neighbours(self, key: str) -> set[str]:
        """The running jobs that share a GPU with this one."""
        if key not in self._running:
            return set()
        ledger, claim = self._running[key]
        own = set(ledger.held[claim])
        return {other.job.key for other, gpus in ledger.held.items() if not own.isdisjoint(gpus)} - {key}

    def waiting(self) -> Mapping[Demand, int]:
        """How many jobs wait with each demand."""
        if self._waiting is None:
            self._waiting = Counter(claim.job.demand for claim in self._backlog)
        return dict(self._waiting)

    def busy_gpus(self, node: str) -> set[str]:
        ledger = self._ledgers.get(node)
        return {ledger.ids[gpu] for gpus in ledger.held.values() for gpu in gpus} if ledger else set()

    def _next_on(self, ledger: Ledger, now: float) -> tuple[Claim, Room] | None:
        """The job to start on this node, and the room to choose its GPUs from."""
        room = ledger.room
        if ledger in self._reservations:
            return self._next_around(self._reservations[ledger], ledger, now)
        claim = self._backlog.find(room, ledger.tags, math.inf, not ledger.held)
        if claim is None:
            return None
        if ledger.held and not self._backlog.leads(claim):
            first = self._backlog.find(ledger.empty, ledger.tags)
            if first and first.priority < claim.priority and first not in self._promised:
                first.overtaken += 1
                # Draining a node idles it, and most jobs find room without that within one round.
                if first.overtaken > len(self._running):
                    self._reserve(first, now)
                    return self._next_on(ledger, now) if ledger in self._reservations else (claim, room)
        return claim, room

    def _next_around(
        self, reservation: _Reservation, ledger: Ledger, now: float
    ) -> tuple[Claim, Room] | None:
        room, later = ledger.room, reservation.later
        if room.fits(reservation.claim):
            return reservation.claim, room
        in_the_way = (claim.end for claim in ledger.held if claim not in later.held)
        reservation.until = min(reservation.until, max(in_the_way, default=now))
        spare = room.within(later.room)
        brief = self._backlog.find(room, ledger.tags, reservation.until - now)
        beside = self._backlog.find(spare, ledger.tags)
        if beside and (brief is None or beside.priority < brief.priority):
            later.book(beside, ledger.choose(beside, spare))
            return beside, spare
        return (brief, room) if brief else None

    def _reserve(self, claim: Claim, now: float) -> None:
        """Promise it the node that should have room first."""
        offers = [
            (_foresee(claim, ledger, now), ledger)
            for ledger in self._ledgers.values()
            if ledger not in self._reservations
            and claim.job.demand.needs <= ledger.tags
            and ledger.empty.fits(claim)
        ]
        reservation, ledger = min(offers, key=lambda offer: (offer[0].until, offer[1].name))
        self._reservations[ledger] = reservation
        self._promised[claim] = ledger
        self._changed.add(ledger)

    def _start(self, claim: Claim, room: Room, ledger: Ledger, now: float) -> Placement:
        key, gpus, ids = claim.job.key, ledger.choose(claim, room), ledger.ids
        self._stop_waiting(key)
        claim.end = now + claim.estimate
        ledger.book(claim, gpus)
        self._running[key] = (ledger, claim)
        return Placement(key, ledger.name, tuple([ids[gpu] for gpu in gpus]))

    def _stop_waiting(self, key: str) -> None:
        claim = self._backlog.remove(key)
        if self._waiting is not None and (left := self._waiting.pop(claim.job.demand) - 1):
            self._waiting[claim.job.demand] = left
        if claim in self._promised:
            self._reconsider(self._promised[claim])

    def _reconsider(self, ledger: Ledger) -> None:
        """Drop the node's promise. A job that still needs one gets it anew before it is overtaken again."""
        if reservation := self._reservations.pop(ledger, None):
            del self._promised[reservation.claim]
        self._changed.add(ledger)


def _foresee(claim: Claim, ledger: Ledger, now: float) -> _Reservation:
    later, until = ledger.fork(), now
    for running in sorted(ledger.held, key=attrgetter("end", "priority")):
        if later.room.fits(claim):
            break
        later.release(running)
        until = max(until, running.end)
    later.book(claim, later.choose(claim, later.room))
    return _Reservation(claim, until, later)


def _smallest_first(ledger: Ledger) -> tuple[int, int, int, str]:
    """Small nodes choose first, which leaves the large ones to the jobs that only they can hold."""
    return (sum(ledger.empty.whole), ledger.empty.cores, ledger.empty.memory, ledger.name)
