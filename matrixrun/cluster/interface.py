"""The interface between the dispatcher and a cluster: its methods, and the events that it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from matrixrun.core.machine import Node
from matrixrun.node.messages import GpuUsage, Phase, Request, TaskResult
from matrixrun.node.part_messages import PartReady, PartSilence
from matrixrun.node.terminal_messages import InputWanted, TerminalOutput
from matrixrun.scheduler.demand import Demand

# Takes a node's name, and returns the ids of its GPUs that are in use or reserved.
BusyGpus = Callable[[str], set[str]]


@dataclass(frozen=True)
class NodeJoined:
    """A node is ready for tasks. Its GPUs may be used only after `GpusLeased` lists them."""

    node: Node


@dataclass(frozen=True)
class GpusLeased:
    """The run's leases on a node have changed."""

    node: Node  # Lists only the GPUs that the run holds now.


@dataclass(frozen=True)
class NodeLost:
    """A node is gone. No result will arrive for its tasks, even if they finish."""

    name: str
    reason: str


@dataclass(frozen=True)
class NodeUnresponsive:
    """A node is late with its answer. The event repeats until the node answers or is lost."""

    name: str
    seconds: float


@dataclass(frozen=True)
class NodeReleased:
    """The run has left an idle node, so that it can scale down. It joins again if a waiting cell fits it."""

    name: str


@dataclass(frozen=True)
class NodeMessage:
    node: str
    message: TaskResult | Phase | GpuUsage | TerminalOutput | InputWanted | PartReady | PartSilence


@dataclass(frozen=True)
class ClusterWarning:
    text: str


ClusterEvent = (
    NodeJoined | GpusLeased | NodeLost | NodeUnresponsive | NodeReleased | NodeMessage | ClusterWarning
)


class Cluster(Protocol):
    """Runs tasks on nodes, and leases their GPUs."""

    def send(self, node: str, requests: Sequence[Request]) -> None:
        """Start tasks, start or end the parts that wait for each other, or give input to a debugged task.

        Each task gets one `TaskResult` after its processes are gone, unless its node is lost.
        """

    def receive(self, seconds: float) -> list[ClusterEvent]:
        """Return new events, waiting up to `seconds` for the first."""

    def lease(self, waiting: Mapping[Demand, int], busy_gpus: BusyGpus) -> list[ClusterEvent]:
        """Request GPUs and nodes for the waiting cells, which are counted by demand. Release idle GPUs."""

    def stop(self) -> None:
        """Interrupt all tasks. Each still gets its result."""
