"""The cluster at `cluster.address`. Its nodes may join and leave, and other Ray jobs may use it.

Import this module only after connecting to Ray, because Ray reads its settings on import.
"""

import functools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from matrixrun.cluster import actor
from matrixrun.cluster.actor_pool import MAX_FAILED_STARTS, ActorPool, start_actor, summarize_error
from matrixrun.cluster.archives import pack_code
from matrixrun.cluster.interface import BusyGpus, ClusterEvent, NodeJoined, NodeLost
from matrixrun.cluster.leases import Leases
from matrixrun.cluster.local_machine import with_memory
from matrixrun.core.errors import RunError
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import Settings
from matrixrun.node.messages import NodeSetup, Request
from matrixrun.scheduler.demand import Demand

_NODE_CHECK_INTERVAL = 1.0
_DESCRIBE_TIMEOUT = 120.0
_WAIT_REASON = "another tenant of the cluster holds them, or the autoscaler has yet to add a node"


class RemoteCluster:
    """Implements `Cluster`. Call `discover_nodes` to plan a run, and `configure` before it starts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._code = ray.put(pack_code())
        self._handles: dict[str, Any] = {}
        self._nodes: dict[str, Node] = {}
        self._leases = Leases(lambda width: _PlacementGroupLease(width, self._nodes), _WAIT_REASON)
        self._actors = ActorPool(Path())
        self._agent_args: tuple[NodeSetup, Any] | None = None
        self._last_node_check = 0.0

    def discover_nodes(self) -> tuple[Node, ...]:
        """Start an actor on each live node, and return the nodes whose actor responds."""
        entries = _live_nodes()
        self._handles = {name: start_actor(entry["NodeID"], self._code) for name, entry in entries.items()}
        descriptions = {name: handle.describe.remote() for name, handle in self._handles.items()}
        nodes, problem = [], None
        for name, ref in descriptions.items():
            try:
                nodes.append(self._make_node(name, entries[name], ray.get(ref, timeout=_DESCRIBE_TIMEOUT)))
            except ray.exceptions.RayError as error:
                problem = f"{name}: {summarize_error(error)}"
                del self._handles[name]
        if problem and not nodes:
            raise RunError(f"no node of the cluster could start matrixrun's actor. {problem}")
        return tuple(nodes)

    def configure(self, setup: NodeSetup, project: bytes, folder: Path) -> None:
        self._actors = ActorPool(folder)
        self._agent_args = (setup, ray.put(project))

    def send(self, node: str, requests: Sequence[Request]) -> None:
        self._actors.send(node, requests)

    def receive(self, seconds: float) -> list[ClusterEvent]:
        events = (
            self._check_nodes() if time.monotonic() - self._last_node_check > _NODE_CHECK_INTERVAL else []
        )
        events += self._actors.receive(0 if events else seconds)
        for event in events:
            if isinstance(event, NodeJoined):
                self._nodes[event.node.name] = event.node
                self._leases.add_node(event.node)
            elif isinstance(event, NodeLost):
                self._nodes.pop(event.name, None)
                self._leases.drop_node(event.name)
        return events

    def lease(self, waiting: Mapping[Demand, int], busy_gpus: BusyGpus) -> list[ClusterEvent]:
        return self._leases.adjust(waiting, busy_gpus)

    def stop(self) -> None:
        self._actors.stop()

    def close(self) -> None:
        self._actors.close()
        self._leases.close()

    def _check_nodes(self) -> list[ClusterEvent]:
        """Start an agent on each new node, and drop the nodes that have left."""
        assert self._agent_args is not None
        self._last_node_check = time.monotonic()
        entries = _live_nodes()
        for name, entry in entries.items():
            if name not in self._actors and self._actors.failed_starts[name] < MAX_FAILED_STARTS:
                handle = self._handles.pop(name, None) or start_actor(entry["NodeID"], self._code)
                started = handle.start_agent.remote(*self._agent_args)
                self._actors.add(name, handle, started, functools.partial(self._make_node, name, entry))
        gone = [name for name in self._nodes if name not in entries and name in self._actors]
        return [self._actors.drop(name, "it left the cluster") for name in gone]

    def _make_node(
        self, name: str, entry: Mapping[str, Any], description: tuple[list[str] | None, list[Gpu]]
    ) -> Node:
        """Combine Ray's entry for a node, its actor's description of it, and the `cluster.*` settings."""
        visible_ids, real_gpus = description
        resources, cluster = entry["Resources"], self._settings.cluster
        count = 0 if self._settings.device == "cpu" and cluster.gpus is None else int(resources.get("GPU", 0))
        gpus = _gpus_by_id((visible_ids or [str(number) for number in range(count)])[:count], real_gpus)
        if cluster.gpu_memory:
            gpus = [with_memory(gpu, cluster.gpu_memory, to_run=True) for gpu in gpus]
        memory = cluster.memory or int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
        return Node(name=name, cpus=cluster.cpus or resources["CPU"], memory=memory, gpus=tuple(gpus))


def _gpus_by_id(ids: Sequence[str], known: Sequence[Gpu]) -> list[Gpu]:
    """Look up each id. An unknown one is a logical GPU, with no hardware behind it."""
    by_id = {gpu.id: gpu for gpu in known}
    return [by_id.get(id) or Gpu(id=id) for id in ids]


def _live_nodes() -> dict[str, Mapping[str, Any]]:
    """Return Ray's entry for each live node that has CPUs. A head with none is meant to run no work."""
    try:
        entries = ray.nodes()
    except Exception as error:
        raise RunError(f"lost the Ray cluster: {summarize_error(error)}") from error
    live = [entry for entry in entries if entry["Alive"] and entry["Resources"].get("CPU")]
    return {f"{entry['NodeManagerHostname']}-{entry['NodeID'][:6]}": entry for entry in live}


class _PlacementGroupLease:
    """A lease request made as a placement group, which the autoscaler and other Ray jobs can see."""

    def __init__(self, width: int, nodes: Mapping[str, Node]) -> None:
        self._width, self._nodes = width, nodes
        self._group = ray.util.placement_group([{"GPU": width}])
        self._ids_ref: Any = None

    def poll(self) -> tuple[str, tuple[Gpu, ...]] | None:
        state = ray.util.placement_group_table(self._group)
        if state.get("state") != "CREATED":
            return None
        if self._ids_ref is None:
            strategy = PlacementGroupSchedulingStrategy(self._group)
            # Without max_calls=0, Ray ends the worker after each task that had a GPU.
            task = ray.remote(num_cpus=0, num_gpus=self._width, max_calls=0, scheduling_strategy=strategy)
            self._ids_ref = task(actor.gpu_ids).remote()
        if not ray.wait([self._ids_ref], timeout=0.01)[0]:
            return None
        try:
            ids = ray.get(self._ids_ref)
        except ray.exceptions.RayError:
            self._ids_ref = None
            return None
        suffix = f"-{state['bundles_to_node_id'][0][:6]}"
        if not (node := next((node for name, node in self._nodes.items() if name.endswith(suffix)), None)):
            return None
        return node.name, tuple(_gpus_by_id(ids, node.gpus))

    def release(self) -> None:
        ray.util.remove_placement_group(self._group)
