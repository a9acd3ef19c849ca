"""The runner's side of a cluster that lives in a `RayProcess`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from matrixrun.cluster.interface import BusyGpus, ClusterEvent, NodeJoined, NodeLost, NodeReleased
from matrixrun.cluster.ray_process import RayProcess
from matrixrun.node.messages import Request
from matrixrun.scheduler.demand import Demand


class ClusterProxy:
    """Implements `Cluster` by forwarding each call. Any call raises RunError once Ray is lost."""

    def __init__(self, process: RayProcess) -> None:
        self._process = process
        self._nodes: set[str] = set()

    def send(self, node: str, requests: Sequence[Request]) -> None:
        # The dispatcher calls `receive` next, so both calls can share one round trip.
        self._process.defer("send", node, requests)

    def receive(self, seconds: float) -> list[ClusterEvent]:
        events: list[ClusterEvent] = self._process.call("receive", seconds)
        for event in events:
            if isinstance(event, NodeJoined):
                self._nodes.add(event.node.name)
            elif isinstance(event, NodeLost | NodeReleased):
                self._nodes.discard(event.name)
        return events

    def lease(self, waiting: Mapping[Demand, int], busy_gpus: BusyGpus) -> list[ClusterEvent]:
        busy = defaultdict(set, {name: busy_gpus(name) for name in self._nodes})
        events: list[ClusterEvent] = self._process.call("lease", waiting, busy.__getitem__)
        return events

    def stop(self) -> None:
        self._process.call("stop")
