"""What the dispatcher needs of a cluster, and what it hears from one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from matrixrun.core.machine import Node
from matrixrun.node.messages import Ended, GpuUse, Order, Phase
from matrixrun.scheduler.demand import Demand


@dataclass(frozen=True)
class NodeJoined:
    """`node` has all that the machine has. Only the GPUs of `Leased` may be used."""

    node: Node


@dataclass(frozen=True)
class Leased:
    """`node` has the GPUs that are this run's now."""

    node: Node


@dataclass(frozen=True)
class NodeLost:
    """Nothing more is heard of its orders, even if they do end."""

    name: str
    why: str


@dataclass(frozen=True)
class Said:
    node: str
    message: Ended | Phase | GpuUse


@dataclass(frozen=True)
class Remark:
    text: str


News = NodeJoined | Leased | NodeLost | Said | Remark


class Cluster(Protocol):
    def send(self, node: str, orders: Sequence[Order]) -> None:
        """Each order is answered by one `Ended`, after its processes are gone, or else by `NodeLost`."""

    def receive(self, seconds: float) -> list[News]:
        """Waits at most this long."""

    def lease(self, waiting: Mapping[Demand, int], taken: Callable[[str], set[str]]) -> list[News]:
        """Get GPUs for what waits, and give back idle ones. `taken` names a node's GPUs that are not idle."""

    def stop(self) -> None:
        """End all orders. Each is still answered."""
