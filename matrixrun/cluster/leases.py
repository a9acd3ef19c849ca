"""Leases whole GPUs while cells wait for them, and releases those that are idle."""

import dataclasses
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from matrixrun.cluster.interface import BusyGpus, ClusterEvent, ClusterWarning, GpusLeased
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.plural import plural
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand, fits_node
from matrixrun.scheduler.parts import place_on_idle, why_unplaceable

logger = logging.getLogger(__name__)

_IDLE_TIMEOUT = 2.0
_WARN_AFTER = 3.0
_MAX_PENDING_PER_BUNDLE = 16


@dataclass(frozen=True)
class Bundle:
    """The GPUs of one node that a lease asks for."""

    width: int  # The number of GPUs.
    gpu_type: str | None = None
    unfit_nodes: frozenset[str] = frozenset()  # The nodes with that many GPUs that do not suit the cell.


Bundles = tuple[Bundle, ...]  # What one lease asks for. Each bundle is on another node.
GpusByNode = Mapping[str, tuple[Gpu, ...]]


class LeaseRequest(Protocol):
    """A request for all the GPUs of a cell. It gets all or none, so that two runs cannot deadlock."""

    def poll(self) -> GpusByNode | None:
        """Return the GPUs if the request has been granted. Does not block.

        A granted request is polled again until its nodes have joined, and must take no further GPUs.
        """

    def release(self) -> None:
        """Release the GPUs, or cancel the request if it is still pending."""


@dataclass(eq=False)
class _Lease:
    request: LeaseRequest
    gpus: GpusByNode
    last_used: float
    # A lease that has lost a node gets no more cells, and is held only until its running parts have ended.
    is_broken: bool = False


class Leases:
    """The run's leases, and its pending requests by their bundles."""

    def __init__(
        self, make_request: Callable[[Bundles], LeaseRequest], cluster: ClusterSettings, wait_reason: str
    ) -> None:
        self._make_request, self._cluster = make_request, cluster
        self._wait_reason = wait_reason  # The likely cause of a long wait, for the warning.
        self._nodes: dict[str, Node] = {}
        self._held: dict[str, list[_Lease]] = {}  # By node. A lease is listed under each of its nodes.
        self._pending: dict[Bundles, list[LeaseRequest]] = {}
        self._warn_at: dict[Bundles, float] = {}
        self._changed: set[str] = set()  # The nodes whose GPUs the dispatcher has yet to hear of.

    def add_node(self, node: Node) -> None:
        self._nodes[node.name], self._held[node.name] = node, []

    def drop_node(self, name: str) -> None:
        self._nodes.pop(name, None)
        for lease in self._held.pop(name, []):
            lease.gpus = {node: gpus for node, gpus in lease.gpus.items() if node != name}
            lease.is_broken = True
            self._changed.update(lease.gpus)
            if not lease.gpus:
                lease.request.release()

    def holds_gpus(self, name: str) -> bool:
        return bool(self._held.get(name))

    def close(self) -> None:
        self._update_requests(Counter())
        for name in list(self._nodes):
            self.drop_node(name)

    def adjust(self, waiting: Mapping[Demand, int], busy_gpus: BusyGpus) -> list[ClusterEvent]:
        """Release idle leases, and request new ones for the demands that the free GPUs cannot meet."""
        now = time.monotonic()
        demands = {demand: count for demand, count in waiting.items() if demand.total_gpus}
        self._release_idle(demands, busy_gpus, now)
        free = [self._leased_node(name, exclude=busy_gpus(name)) for name in self._held]
        wanted: Counter[Bundles] = Counter()
        for demand, count in demands.items():
            if why_unplaceable(demand, free, self._cluster):
                wanted[self._bundles(demand)] += count
        self._update_requests(wanted)
        self._collect_granted(now)
        changed, self._changed = self._changed & self._held.keys(), set()
        return [*(GpusLeased(self._leased_node(name)) for name in changed), *self._wait_warnings(now)]

    def _bundles(self, demand: Demand) -> Bundles:
        """Return a bundle for each node on which the cell would take GPUs, if the cluster were idle."""
        nodes = list(self._nodes.values())
        placed = place_on_idle(demand, nodes, self._cluster) if demand.other_roles else None
        if placed is None:
            return tuple(self._bundle(part.gpus, [part]) for part in demand.parts if part.gpus)
        parts: dict[str, list[Demand]] = defaultdict(list)
        gpus: dict[str, set[int]] = defaultdict(set)
        for part, allocation in zip(demand.parts, placed, strict=True):
            parts[allocation.node.name].append(part)
            gpus[allocation.node.name].update(allocation.gpus)
        return tuple(self._bundle(len(gpus[name]), parts[name]) for name in parts if gpus[name])

    def _bundle(self, width: int, parts: Sequence[Demand]) -> Bundle:
        together = Demand.of_roles(parts)
        wide_enough = (node for node in self._nodes.values() if len(node.gpus) >= width)
        unfit = frozenset(
            node.name for node in wide_enough if why_unplaceable(together, [node], self._cluster)
        )
        return Bundle(width, next(filter(None, (part.gpu_type for part in parts)), None), unfit)

    def _release_idle(self, demands: Iterable[Demand], busy_gpus: BusyGpus, now: float) -> None:
        nodes = [self._leased_node(name) for name in self._held]
        # A GPU is not idle while the packer keeps it free for a wide cell. But the leases that are only
        # a share of what a cell needs must go, or two runs could each wait for the other's.
        placeable = [demand for demand in demands if not why_unplaceable(demand, nodes, self._cluster)]
        roles = [role for demand in placeable for role in demand.roles if role.gpus]
        needed = {node.name for node in nodes if any(fits_node(node, role) for role in roles)}
        busy = {name: busy_gpus(name) for name in self._held}
        for lease in dict.fromkeys(lease for leases in self._held.values() for lease in leases):
            is_busy = any(gpu.id in busy[name] for name, gpus in lease.gpus.items() for gpu in gpus)
            if is_busy or (not lease.is_broken and not needed.isdisjoint(lease.gpus)):
                lease.last_used = now
            elif lease.is_broken or now - lease.last_used > _IDLE_TIMEOUT:
                lease.request.release()
                for name, gpus in lease.gpus.items():
                    logger.info("Released idle GPUs %s on %s", [gpu.id for gpu in gpus], name)
                    self._held[name].remove(lease)
                    self._changed.add(name)

    def _update_requests(self, wanted: Counter[Bundles]) -> None:
        """Cancel or add requests until each has the wanted number. The hardest to place go first."""
        for bundles in sorted(wanted.keys() | self._pending.keys(), key=_difficulty, reverse=True):
            requests, count = self._pending.pop(bundles, []), min(wanted[bundles], _MAX_PENDING_PER_BUNDLE)
            for request in requests[count:]:
                request.release()
            added = [self._make_request(bundles) for _ in range(count - len(requests))]
            if added:
                logger.debug("Requested %d more leases of %s", len(added), bundles)
            if count:
                self._pending[bundles] = requests[:count] + added

    def _collect_granted(self, now: float) -> None:
        """Turn granted requests into leases."""
        for requests in self._pending.values():
            for request in list(requests):
                if (granted := request.poll()) and granted.keys() <= self._held.keys():
                    requests.remove(request)
                    lease = _Lease(request, granted, now)
                    for name, gpus in granted.items():
                        logger.info("Leased GPUs %s on %s", [gpu.id for gpu in gpus], name)
                        self._held[name].append(lease)
                        self._changed.add(name)

    def _wait_warnings(self, now: float) -> list[ClusterWarning]:
        """Warn once about each long wait for more GPUs than the run holds on suitable nodes."""
        held = {name: len(self._leased_node(name).gpus) for name in self._held}

        def is_lacking(bundle: Bundle, nodes: int) -> bool:
            suitable = (name for name in held if name not in bundle.unfit_nodes)
            return sum(held[name] >= bundle.width for name in suitable) < nodes

        self._warn_at = {
            bundles: self._warn_at.get(bundles, now + _WARN_AFTER)
            for bundles in self._pending
            if any(is_lacking(bundle, nodes) for bundle, nodes in Counter(bundles).items())
        }
        warnings = []
        for bundles, deadline in self._warn_at.items():
            if now > deadline:
                self._warn_at[bundles] = math.inf
                gpus = " and ".join(_describe(bundle, nodes) for bundle, nodes in Counter(bundles).items())
                warnings.append(ClusterWarning(f"Waiting for a lease on {gpus}: {self._wait_reason}."))
        return warnings

    def _leased_node(self, name: str, exclude: Container[str] = ()) -> Node:
        """Return the node with only the GPUs that the run may use, in numeric order."""
        usable = (lease for lease in self._held[name] if not lease.is_broken)
        gpus = [gpu for lease in usable for gpu in lease.gpus[name] if gpu.id not in exclude]
        gpus.sort(key=lambda gpu: (len(gpu.id), gpu.id))
        return dataclasses.replace(self._nodes[name], gpus=tuple(gpus))


def _difficulty(bundles: Bundles) -> tuple[int, int]:
    return sum(bundle.width for bundle in bundles), sum(len(bundle.unfit_nodes) for bundle in bundles)


def _describe(bundle: Bundle, nodes: int) -> str:
    gpus = plural(bundle.width, f"{bundle.gpu_type or ''} GPU".strip())
    if nodes > 1:
        return f"{gpus} of each of {nodes} nodes"
    return f"{gpus} of one node" if bundle.width > 1 else gpus
