"""What the dispatcher needs of a cluster, and what it hears from one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from matrixrun.core.machine import Node
from matrixrun.node.messages import GpuUsage, Phase, TaskRequest, TaskResult
from matrixrun.scheduler.demand import Demand


@dataclass(frozen=True)
class NodeJoined:
    """`node` has all that the machine has. Only the GPUs of `GpusLeased` may be used."""

    node: Node


@dataclass(frozen=True)
class GpusLeased:
    """`node` has the GPUs that are this run's now."""

    node: Node


@dataclass(frozen=True)
class NodeLost:
    """Nothing more is heard of its orders, even if they do end."""

    name: str
    why: str


@dataclass(frozen=True)
class NodeMessage:
    node: str
    message: TaskResult | Phase | GpuUsage


@dataclass(frozen=True)
class ClusterWarning:
    text: str


ClusterEvent = NodeJoined | GpusLeased | NodeLost | NodeMessage | ClusterWarning


class Cluster(Protocol):
    def send(self, node: str, orders: Sequence[TaskRequest]) -> None:
        """Each order is answered by one `TaskResult`, after its processes are gone, or else by `NodeLost`."""

    def receive(self, seconds: float) -> list[ClusterEvent]:
        """Waits at most this long."""

    def lease(self, waiting: Mapping[Demand, int], taken: Callable[[str], set[str]]) -> list[ClusterEvent]:
        """Get GPUs for what waits, and give back idle ones. `taken` names a node's GPUs that are not idle."""

    def stop(self) -> None:
        """End all orders. Each is still answered."""
