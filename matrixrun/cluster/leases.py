"""Takes whole GPUs when cells wait for them, and gives back those that idle."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from matrixrun.cluster.interface import ClusterEvent, ClusterWarning, GpusLeased
from matrixrun.core.machine import Gpu, Node
from matrixrun.scheduler.demand import Demand, why_no_room

_IDLE_FOR = 2.0
_REMARK_AFTER = 3.0
_MAX_REQUESTS = 16


class LeaseRequest(Protocol):
    """For several GPUs of one node, all at once, so that two runs cannot each hold half of what they need."""

    def granted(self) -> tuple[str, tuple[Gpu, ...]] | None:
        """The node's name and the GPUs, once they are had. Never waits."""

    def give_back(self) -> None:
        """Whether or not it was granted."""


@dataclass
class _Lease:
    request: LeaseRequest
    gpus: tuple[Gpu, ...]
    used: float


class Leases:
    """`rival` says who may have the GPUs that do not come."""

    def __init__(self, request: Callable[[int], LeaseRequest], rival: str) -> None:
        self._request, self._rival = request, rival
        self._nodes: dict[str, Node] = {}
        self._held: dict[str, list[_Lease]] = {}
        self._open: dict[int, list[LeaseRequest]] = {}
        self._wanting_since: dict[int, float] = {}

    def add_node(self, node: Node) -> None:
        self._nodes[node.name], self._held[node.name] = node, []

    def drop_node(self, name: str) -> None:
        self._nodes.pop(name, None)
        for lease in self._held.pop(name, []):
            lease.request.give_back()

    def close(self) -> None:
        self._ask(Counter())
        for name in list(self._nodes):
            self.drop_node(name)

    def adjust(self, waiting: Mapping[Demand, int], taken: Callable[[str], set[str]]) -> list[ClusterEvent]:
        now = time.monotonic()
        demands = {demand: count for demand, count in waiting.items() if demand.gpus}
        changed = {name for name in self._held if self._give_back_idle(name, demands, taken(name), now)}
        idle = [self._leased(name, taken(name)) for name in self._held]
        wanted: Counter[int] = Counter()
        for demand, count in demands.items():
            if why_no_room(demand, idle):
                wanted[demand.gpus] += count
        self._ask(wanted)
        changed |= self._collect(now)
        return [*(GpusLeased(self._leased(name, set())) for name in changed), *self._remarks(now)]

    def _give_back_idle(self, name: str, demands: Mapping[Demand, int], taken: set[str], now: float) -> bool:
        leases, node = self._held[name], self._leased(name, set())
        # A GPU is not idle while the packer keeps it free for a wide cell.
        awaited = any(why_no_room(demand, [node]) is None for demand in demands)
        for lease in leases:
            if awaited or any(gpu.id in taken for gpu in lease.gpus):
                lease.used = now
        idle = [lease for lease in leases if now - lease.used > _IDLE_FOR]
        for lease in idle:
            lease.request.give_back()
            leases.remove(lease)
        return bool(idle)

    def _ask(self, wanted: Counter[int]) -> None:
        for width in sorted(wanted.keys() | self._open.keys(), reverse=True):
            requests, count = self._open.pop(width, []), min(wanted[width], _MAX_REQUESTS)
            for request in requests[count:]:
                request.give_back()
            if count:
                self._open[width] = requests[:count] + [
                    self._request(width) for _ in range(count - len(requests))
                ]

    def _collect(self, now: float) -> set[str]:
        changed = set()
        for requests in self._open.values():
            for request in list(requests):
                if (granted := request.granted()) and granted[0] in self._held:
                    requests.remove(request)
                    self._held[granted[0]].append(_Lease(request, granted[1], now))
                    changed.add(granted[0])
        return changed

    def _remarks(self, now: float) -> list[ClusterWarning]:
        """Speaks once of each wait that this run's own cells do not explain."""
        most = max((len(self._leased(name, set()).gpus) for name in self._held), default=0)
        since = self._wanting_since = {w: self._wanting_since.get(w, now) for w in self._open if w > most}
        late = [width for width, start in since.items() if now - start > _REMARK_AFTER]
        since.update(dict.fromkeys(late, float("inf")))
        return [
            ClusterWarning(
                f"Waiting for a lease on {width} GPU{'s of one node' * (width > 1)}: {self._rival}."
            )
            for width in late
        ]

    def _leased(self, name: str, less: set[str]) -> Node:
        gpus = (gpu for lease in self._held[name] for gpu in lease.gpus if gpu.id not in less)
        return dataclasses.replace(
            self._nodes[name], gpus=tuple(sorted(gpus, key=lambda gpu: (len(gpu.id), gpu.id)))
        )
