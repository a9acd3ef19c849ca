"""Leases whole GPUs while cells wait for them, and releases those that are idle."""

import dataclasses
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from matrixrun.cluster.interface import BusyGpus, ClusterEvent, ClusterWarning, GpusLeased
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.plural import plural
from matrixrun.scheduler.demand import Demand, why_no_room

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


class LeaseRequest(Protocol):
    """A request for several GPUs of one node. It gets all or none, so that two runs cannot deadlock."""

    def poll(self) -> tuple[str, tuple[Gpu, ...]] | None:
        """Return the node's name and the GPUs if the request has been granted. Does not block."""

    def release(self) -> None:
        """Release the GPUs, or cancel the request if it is still pending."""


@dataclass
class _Lease:
    request: LeaseRequest
    gpus: tuple[Gpu, ...]
    last_used: float


class Leases:
    """The run's leases by node, and its pending requests by bundle."""

    def __init__(self, make_request: Callable[[Bundle], LeaseRequest], wait_reason: str) -> None:
        self._make_request = make_request
        self._wait_reason = wait_reason  # The likely cause of a long wait, for the warning.
        self._nodes: dict[str, Node] = {}
        self._held: dict[str, list[_Lease]] = {}
        self._pending: dict[Bundle, list[LeaseRequest]] = {}
        self._warn_at: dict[Bundle, float] = {}

    def add_node(self, node: Node) -> None:
        self._nodes[node.name], self._held[node.name] = node, []

    def drop_node(self, name: str) -> None:
        self._nodes.pop(name, None)
        for lease in self._held.pop(name, []):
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
        demands = {demand: count for demand, count in waiting.items() if demand.gpus}
        changed = {name for name in self._held if self._release_idle(name, demands, busy_gpus(name), now)}
        free = [self._leased_node(name, exclude=busy_gpus(name)) for name in self._held]
        wanted: Counter[Bundle] = Counter()
        for demand, count in demands.items():
            if why_no_room(demand, free):
                wanted[self._bundle(demand)] += count
        self._update_requests(wanted)
        changed |= self._collect_granted(now)
        return [*(GpusLeased(self._leased_node(name)) for name in changed), *self._wait_warnings(now)]

    def _bundle(self, demand: Demand) -> Bundle:
        wide_enough = (node for node in self._nodes.values() if len(node.gpus) >= demand.gpus)
        unfit = frozenset(node.name for node in wide_enough if why_no_room(demand, [node]))
        return Bundle(demand.gpus, unfit_nodes=unfit)

    def _release_idle(self, name: str, demands: Iterable[Demand], busy: set[str], now: float) -> bool:
        leases, node = self._held[name], self._leased_node(name)
        # A GPU is not idle while the packer keeps it free for a wide cell.
        needed = any(why_no_room(demand, [node]) is None for demand in demands)
        for lease in leases:
            if needed or any(gpu.id in busy for gpu in lease.gpus):
                lease.last_used = now
        idle = [lease for lease in leases if now - lease.last_used > _IDLE_TIMEOUT]
        for lease in idle:
            logger.info("Released idle GPUs %s on %s", [gpu.id for gpu in lease.gpus], name)
            lease.request.release()
            leases.remove(lease)
        return bool(idle)

    def _update_requests(self, wanted: Counter[Bundle]) -> None:
        """Cancel or add requests until each bundle has the wanted number. The hardest to place go first."""
        bundles = wanted.keys() | self._pending.keys()
        for bundle in sorted(bundles, key=lambda one: (one.width, len(one.unfit_nodes)), reverse=True):
            requests, count = self._pending.pop(bundle, []), min(wanted[bundle], _MAX_PENDING_PER_BUNDLE)
            for request in requests[count:]:
                request.release()
            added = [self._make_request(bundle) for _ in range(count - len(requests))]
            if added:
                logger.debug("Requested %d more leases of %s", len(added), bundle)
            if count:
                self._pending[bundle] = requests[:count] + added

    def _collect_granted(self, now: float) -> set[str]:
        """Turn granted requests into leases, and return the names of their nodes."""
        changed = set()
        for requests in self._pending.values():
            for request in list(requests):
                if (granted := request.poll()) and granted[0] in self._held:
                    name, gpus = granted
                    logger.info("Leased GPUs %s on %s", [gpu.id for gpu in gpus], name)
                    requests.remove(request)
                    self._held[name].append(_Lease(request, gpus, now))
                    changed.add(name)
        return changed

    def _wait_warnings(self, now: float) -> list[ClusterWarning]:
        """Warn once about each long wait for more GPUs than the run holds on any one suitable node."""
        held = {name: len(self._leased_node(name).gpus) for name in self._held}
        self._warn_at = {
            bundle: self._warn_at.get(bundle, now + _WARN_AFTER)
            for bundle in self._pending
            if all(count < bundle.width or name in bundle.unfit_nodes for name, count in held.items())
        }
        warnings = []
        for bundle, deadline in self._warn_at.items():
            if now > deadline:
                self._warn_at[bundle] = math.inf
                gpus = plural(bundle.width, f"{bundle.gpu_type or ''} GPU".strip())
                where = " of one node" if bundle.width > 1 else ""
                warnings.append(ClusterWarning(f"Waiting for a lease on {gpus}{where}: {self._wait_reason}."))
        return warnings

    def _leased_node(self, name: str, exclude: Container[str] = ()) -> Node:
        """Return the node with only the GPUs that the run holds, in numeric order."""
        gpus = [gpu for lease in self._held[name] for gpu in lease.gpus if gpu.id not in exclude]
        gpus.sort(key=lambda gpu: (len(gpu.id), gpu.id))
        return dataclasses.replace(self._nodes[name], gpus=tuple(gpus))
