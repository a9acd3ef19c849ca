"""The cluster at `cluster.address`. Its nodes may join and leave, and other Ray jobs may use it.

Import this module only after connecting to Ray, because Ray reads its settings on import.
"""

import functools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from matrixrun.cluster.actor_pool import MAX_FAILED_STARTS, ActorPool, start_actor, summarize_error
from matrixrun.cluster.archives import pack_code
from matrixrun.cluster.idle_nodes import IdleNodes
from matrixrun.cluster.interface import BusyGpus, ClusterEvent, NodeJoined, NodeLost, NodeReleased
from matrixrun.cluster.leases import Bundles, Leases
from matrixrun.cluster.placement_groups import PlacementGroupLease, bundle_options
from matrixrun.cluster.ray_nodes import Description, RayEntry, RayNode, cluster_device
from matrixrun.core.accelerators import accelerator
from matrixrun.core.errors import RunError
from matrixrun.core.machine import Node
from matrixrun.core.settings import Device, Settings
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
        self._device: Device = "cuda"
        self._entries: dict[str, RayEntry] = {}  # Ray's live nodes, as last seen.
        self._known: dict[str, Node] = {}  # The live nodes that have ever been described.
        self._nodes: dict[str, Node] = {}  # Those that have joined, and have not been released.
        self._leases = Leases(self._request_lease, settings.cluster, _WAIT_REASON)
        self._idle = IdleNodes(settings.cluster.idle_timeout)
        self._actors = ActorPool(Path())
        self._agent_args: tuple[NodeSetup, Any] | None = None
        self._last_node_check = 0.0

    def discover_nodes(self) -> tuple[Node, ...]:
        """Start an actor on each live node, and return the nodes whose actor responds."""
        entries = {name: entry for name, entry in _live_nodes().items() if _has_cpus(entry)}
        self._handles = {name: start_actor(entry["NodeID"], self._code) for name, entry in entries.items()}
        descriptions = {name: handle.describe.remote() for name, handle in self._handles.items()}
        nodes, problem = [], None
        for name, ref in descriptions.items():
            try:
                nodes.append(RayNode(name, entries[name], ray.get(ref, timeout=_DESCRIBE_TIMEOUT)))
            except ray.exceptions.RayError as error:
                problem = f"{name}: {summarize_error(error)}"
                del self._handles[name]
        if problem and not nodes:
            raise RunError(f"no node of the cluster could start matrixrun's actor. {problem}")
        self._device = cluster_device(self._settings, nodes)
        for node in nodes:
            self._leases.add_node(self._make_node(*node))
        return tuple(self._known.values())

    def configure(self, setup: NodeSetup, project: bytes, folder: Path) -> None:
        self._actors = ActorPool(folder)
        self._entries = _live_nodes()
        self._agent_args = (setup, ray.put(project))

    def send(self, node: str, requests: Sequence[Request]) -> None:
        self._idle.on_requests(node, requests)
        self._actors.send(node, requests)

    def receive(self, seconds: float) -> list[ClusterEvent]:
        events = (
            self._check_nodes() if time.monotonic() - self._last_node_check > _NODE_CHECK_INTERVAL else []
        )
        events += self._actors.receive(0 if events else seconds)
        for event in events:
            self._idle.on_event(event)
            if isinstance(event, NodeJoined):
                self._nodes[event.node.name] = event.node
                self._leases.add_node(event.node)
            elif isinstance(event, NodeLost):
                self._nodes.pop(event.name, None)
                self._leases.drop_node(event.name)
        return [*events, *self._actors.unresponsive()]

    def lease(self, waiting: Mapping[Demand, int], busy_gpus: BusyGpus) -> list[ClusterEvent]:
        self._idle.set_waiting(waiting.keys())
        return self._leases.adjust(waiting, busy_gpus)

    def stop(self) -> None:
        self._actors.stop()

    def close(self) -> None:
        self._actors.close()
        self._leases.close()

    def _check_nodes(self) -> list[ClusterEvent]:
        """Start an agent on each new or needed node, and drop the nodes that have left or are idle."""
        assert self._agent_args is not None
        self._last_node_check = time.monotonic()
        self._entries = _live_nodes()
        for name, entry in self._entries.items():
            if name not in self._actors and name not in self._idle.released and self._is_usable(name):
                handle = self._handles.pop(name, None) or start_actor(entry["NodeID"], self._code)
                started = handle.start_agent.remote(*self._agent_args)
                self._actors.add(name, handle, started, functools.partial(self._make_node, name, entry))
        events: list[ClusterEvent] = []
        for name in self._idle.release(self._leases.holds_gpus):
            self._actors.drop(name, "it is idle")
            del self._nodes[name]
            events.append(NodeReleased(name))
        for name in self._known.keys() - self._entries.keys():
            del self._known[name]
            self._leases.drop_node(name)
            if name in self._nodes:
                events.append(self._actors.drop(name, "it left the cluster"))
        return events

    def _is_usable(self, name: str) -> bool:
        return _has_cpus(self._entries[name]) and self._actors.failed_starts[name] < MAX_FAILED_STARTS

    def _make_node(self, name: str, entry: RayEntry, description: Description) -> Node:
        self._known[name] = RayNode(name, entry, description).to_node(self._settings, self._device)
        return self._known[name]

    def _request_lease(self, bundles: Bundles) -> PlacementGroupLease:
        resource = accelerator(self._device).ray_resource
        nodes = {**self._known, **{name: None for name in self._entries if not self._is_usable(name)}}
        options = [bundle_options(bundle, resource, self._entries, nodes) for bundle in bundles]
        return PlacementGroupLease(resource, options, self._nodes)


def _live_nodes() -> dict[str, RayEntry]:
    try:
        entries = ray.nodes()
    except Exception as error:
        raise RunError(f"lost the Ray cluster: {summarize_error(error)}") from error
    return {
        f"{entry['NodeManagerHostname']}-{entry['NodeID'][:6]}": entry for entry in entries if entry["Alive"]
    }


def _has_cpus(entry: RayEntry) -> bool:
    """Whether the node is meant to run work, which a head without CPUs is not."""
    return bool(entry["Resources"].get("CPU"))
