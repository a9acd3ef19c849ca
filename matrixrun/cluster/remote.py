"""The cluster at `cluster.address`, whose nodes come and go, and which may have other tenants.

Import it only once Ray is connected: Ray reads its settings when it is imported.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from matrixrun.cluster import actor
from matrixrun.cluster.actor_pool import MAX_FAILED_STARTS, ActorPool, explain, start_actor
from matrixrun.cluster.archives import pack_code
from matrixrun.cluster.interface import ClusterEvent, NodeJoined, NodeLost
from matrixrun.cluster.leases import Leases
from matrixrun.cluster.local_machine import with_memory
from matrixrun.core.errors import RunError
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import Settings
from matrixrun.node.messages import NodeSetup, TaskRequest
from matrixrun.scheduler.demand import Demand

_LOOK_EVERY = 1.0
_ANSWER_WITHIN = 120.0
_RIVAL = "another tenant of the cluster holds them, or the autoscaler has yet to add a node"


class RemoteCluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._code = ray.put(pack_code())
        self._handles: dict[str, Any] = {}
        self._nodes: dict[str, Node] = {}
        self._leases = Leases(lambda width: _Group(width, self._nodes), _RIVAL)
        self._actors = ActorPool(Path())
        self._opening: tuple[NodeSetup, Any] | None = None
        self._looked = 0.0

    def discover_nodes(self) -> tuple[Node, ...]:
        """The nodes that are there now."""
        found = _living_nodes()
        self._handles = {name: start_actor(entry["NodeID"], self._code) for name, entry in found.items()}
        asked = {name: handle.describe.remote() for name, handle in self._handles.items()}
        nodes, problem = [], None
        for name, reference in asked.items():
            try:
                nodes.append(self._node(name, found[name], ray.get(reference, timeout=_ANSWER_WITHIN)))
            except ray.exceptions.RayError as error:
                problem = f"{name}: {explain(error)}"
                del self._handles[name]
        if problem and not nodes:
            raise RunError(f"no node of the cluster could start matrixrun's actor. {problem}")
        return tuple(nodes)

    def configure(self, setup: NodeSetup, project: bytes, folder: Path) -> None:
        self._actors = ActorPool(folder)
        self._opening = (setup, ray.put(project))

    def send(self, node: str, orders: Sequence[TaskRequest]) -> None:
        self._actors.send(node, orders)

    def receive(self, seconds: float) -> list[ClusterEvent]:
        news = self._look() if time.monotonic() - self._looked > _LOOK_EVERY else []
        news += self._actors.receive(0 if news else seconds)
        for each in news:
            if isinstance(each, NodeJoined):
                self._nodes[each.node.name] = each.node
                self._leases.add_node(each.node)
            elif isinstance(each, NodeLost):
                self._nodes.pop(each.name, None)
                self._leases.drop_node(each.name)
        return news

    def lease(self, waiting: Mapping[Demand, int], taken: Callable[[str], set[str]]) -> list[ClusterEvent]:
        return self._leases.adjust(waiting, taken)

    def stop(self) -> None:
        self._actors.stop()

    def close(self) -> None:
        self._actors.close()
        self._leases.close()

    def _look(self) -> list[ClusterEvent]:
        assert self._opening is not None
        self._looked = time.monotonic()
        found = _living_nodes()
        for name, entry in found.items():
            if name not in self._actors and self._actors.failed_starts[name] < MAX_FAILED_STARTS:
                handle = self._handles.pop(name, None) or start_actor(entry["NodeID"], self._code)
                opened = handle.open.remote(*self._opening)
                self._actors.open(name, handle, opened, functools.partial(self._node, name, entry))
        gone = [name for name in self._nodes if name not in found and name in self._actors]
        return [self._actors.lose(name, "it left the cluster") for name in gone]

    def _node(
        self, name: str, entry: Mapping[str, Any], described: tuple[list[str] | None, list[Gpu]]
    ) -> Node:
        (ids, cards), resources, cluster = described, entry["Resources"], self._settings.cluster
        count = 0 if self._settings.device == "cpu" and cluster.gpus is None else int(resources.get("GPU", 0))
        real = {gpu.id: gpu for gpu in cards}
        gpus = [
            real.get(id) or Gpu(id=id) for id in (ids or [str(number) for number in range(count)])[:count]
        ]
        if cluster.gpu_memory:
            gpus = [with_memory(gpu, cluster.gpu_memory, to_run=True) for gpu in gpus]
        memory = cluster.memory or int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
        return Node(name=name, cpus=cluster.cpus or resources["CPU"], memory=memory, gpus=tuple(gpus))


def _living_nodes() -> dict[str, Mapping[str, Any]]:
    """A head without CPUs is one that its owner keeps free of work."""
    try:
        entries = ray.nodes()
    except Exception as error:
        raise RunError(f"lost the Ray cluster: {explain(error)}") from error
    return {_name(entry): entry for entry in entries if entry["Alive"] and entry["Resources"].get("CPU")}


def _name(entry: Mapping[str, Any]) -> str:
    return f"{entry['NodeManagerHostname']}-{entry['NodeID'][:6]}"


class _Group:
    """A lease as a placement group, which the autoscaler sees and other tenants' tasks respect."""

    def __init__(self, width: int, nodes: Mapping[str, Node]) -> None:
        self._width, self._nodes = width, nodes
        self._group = ray.util.placement_group([{"GPU": width}])
        self._ids: Any = None

    def granted(self) -> tuple[str, tuple[Gpu, ...]] | None:
        state = ray.util.placement_group_table(self._group)
        if state.get("state") != "CREATED":
            return None
        if self._ids is None:
            inside = PlacementGroupSchedulingStrategy(self._group)
            # Without max_calls=0, Ray ends the worker after each task that had a GPU.
            task = ray.remote(num_cpus=0, num_gpus=self._width, max_calls=0, scheduling_strategy=inside)
            self._ids = task(actor.gpu_ids).remote()
        if not ray.wait([self._ids], timeout=0.01)[0]:
            return None
        try:
            ids = ray.get(self._ids)
        except ray.exceptions.RayError:
            self._ids = None
            return None
        suffix = f"-{state['bundles_to_node_id'][0][:6]}"
        if not (node := next((node for name, node in self._nodes.items() if name.endswith(suffix)), None)):
            return None
        known = {gpu.id: gpu for gpu in node.gpus}
        return node.name, tuple(known.get(id) or Gpu(id=id) for id in ids)

    def give_back(self) -> None:
        ray.util.remove_placement_group(self._group)
