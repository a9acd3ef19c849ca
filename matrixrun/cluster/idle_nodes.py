"""Finds the nodes that a run does not need for now. Ray counts a node as busy while an actor is on it."""

import time
from collections.abc import Callable, Collection, Iterable

from matrixrun.cluster.interface import ClusterEvent, NodeJoined, NodeLost, NodeMessage
from matrixrun.core.machine import Node
from matrixrun.node.messages import Request, TaskRequest, TaskResult
from matrixrun.scheduler.demand import Demand, fits_node


class IdleNodes:
    """A node is idle while it has no task and no lease, and no part of a waiting cell fits it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._nodes: dict[str, Node] = {}
        self._tasks: dict[str, set[int]] = {}  # The ids of the running tasks, by node.
        self._last_needed: dict[str, float] = {}
        self._waiting: Collection[Demand] = ()
        self.released: dict[str, Node] = {}

    def on_requests(self, node: str, requests: Iterable[Request]) -> None:
        if node in self._tasks:
            self._tasks[node].update(request.id for request in requests if isinstance(request, TaskRequest))

    def on_event(self, event: ClusterEvent) -> None:
        match event:
            case NodeJoined(node):
                self._nodes[node.name], self._tasks[node.name] = node, set()
                self._last_needed[node.name] = time.monotonic()
            case NodeLost(name):
                self._forget(name)
            case NodeMessage(name, TaskResult() as result) if name in self._tasks:
                self._tasks[name].discard(result.id)
                self._last_needed[name] = time.monotonic()

    def set_waiting(self, demands: Collection[Demand]) -> None:
        """Record the waiting cells' demands, and take back the released nodes that one of them fits."""
        self._waiting = demands
        self.released = {name: node for name, node in self.released.items() if not self._is_wanted(node)}

    def release(self, has_leases: Callable[[str], bool]) -> list[str]:
        """Move the nodes that have been idle for the timeout to `released`, and return their names."""
        now = time.monotonic()
        for name, node in self._nodes.items():
            if self._tasks[name] or has_leases(name) or self._is_wanted(node):
                self._last_needed[name] = now
        idle = [
            name for name, last in self._last_needed.items() if self._timeout and now - last > self._timeout
        ]
        for name in idle:
            self.released[name] = self._nodes[name]
            self._forget(name)
        return idle

    def _is_wanted(self, node: Node) -> bool:
        return any(fits_node(node, role) for demand in self._waiting for role in demand.roles)

    def _forget(self, name: str) -> None:
        for table in (self._nodes, self._tasks, self._last_needed):
            table.pop(name, None)
