"""The cluster of a run without `cluster.address`: a private Ray instance on this machine."""

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from matrixrun.cell import processes
from matrixrun.cluster.interface import (
    BusyGpus,
    Cluster,
    ClusterEvent,
    ClusterWarning,
    GpusLeased,
    NodeJoined,
    NodeLost,
)
from matrixrun.cluster.leases import Bundles, GpusByNode, Leases
from matrixrun.cluster.local_machine import LocalMachine
from matrixrun.cluster.proxy import ClusterProxy
from matrixrun.cluster.ray_process import RayProcess
from matrixrun.cluster.ray_session import embedded_ray
from matrixrun.cluster.ray_versions import token_auth_warning
from matrixrun.core.cell import Config
from matrixrun.core.errors import RunError
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.node.folders import make_work_folder
from matrixrun.node.janitor import Janitor
from matrixrun.node.launch import prestart_servers
from matrixrun.node.locks import claim
from matrixrun.node.messages import NodeSetup, Request
from matrixrun.scheduler.demand import Demand


@contextlib.contextmanager
def embedded_cluster(
    machine: LocalMachine,
    nodes: Sequence[Node],
    settings: ClusterSettings,
    setup: NodeSetup,
    first_configs: Sequence[Config],
    is_stopping: Callable[[], bool],
) -> Iterator[Cluster]:
    """Start a private Ray instance. The fork servers for `first_configs` start meanwhile, to save time."""
    with contextlib.ExitStack() as stack:
        try:
            work = make_work_folder()
        except OSError as error:
            raise RunError(f"cannot make a temp folder: {error}") from error
        janitor = stack.enter_context(contextlib.closing(Janitor(work)))
        setups = {node: dataclasses.replace(setup, work=f"{work}/n{i}") for i, node in enumerate(nodes)}
        for node_setup in setups.values():
            Path(node_setup.work).mkdir()
        stack.enter_context(contextlib.closing(prestart_servers(setups[nodes[0]], first_configs)))
        gpus = [gpu for node in nodes for gpu in node.gpus]
        uuids = {gpu: machine.devices[gpu.id].uuid for gpu in gpus} if machine.devices else {}
        process = RayProcess.start(_start_cluster, work, setups, uuids, settings, is_stopping=is_stopping)
        stack.callback(process.close)
        janitor.register(process.tree())
        yield ClusterProxy(process)


@contextlib.contextmanager
def _start_cluster(
    work: str, setups: Mapping[Node, NodeSetup], uuids: Mapping[Gpu, str], settings: ClusterSettings
) -> Iterator[Cluster]:
    with embedded_ray(work), contextlib.closing(_EmbeddedCluster(setups, uuids, settings)) as cluster:
        yield cluster


class _EmbeddedCluster:
    """Implements `Cluster`. It imports `actor_pool` late, since Ray reads its settings on import."""

    def __init__(
        self, setups: Mapping[Node, NodeSetup], uuids: Mapping[Gpu, str], settings: ClusterSettings
    ) -> None:
        import ray

        from matrixrun.cluster.actor_pool import ActorPool

        self._warning = token_auth_warning(ray.__version__)
        self._setups = setups
        names = {
            process.pid: processes.read_proc_file(process.pid, "comm").decode(errors="replace").strip()
            for process in processes.live_descendants()
            if process.parent == os.getpid()
        }
        self._ray_servers = {pid: name for pid, name in names.items() if name in ("gcs_server", "raylet")}
        setup = next(iter(setups.values()))
        self._actors = ActorPool(Path(setup.folder or ""))
        # No other job uses this Ray. Leases are needed only for real GPUs, which other runs may want.
        wait_reason = "another matrixrun on this machine holds them"
        make_request = functools.partial(_GpuLocks, list(setups), uuids)
        self._leases = Leases(make_request, settings, wait_reason) if uuids else None

    def send(self, node: str, requests: Sequence[Request]) -> None:
        self._actors.send(node, requests)

    def receive(self, seconds: float) -> list[ClusterEvent]:
        from matrixrun.cluster.actor_pool import MAX_FAILED_STARTS, start_actor

        for node, setup in self._setups.items():
            if node.name not in self._actors:
                handle = start_actor(None, None)
                self._actors.add(node.name, handle, handle.start_agent.remote(setup, None), _constant(node))
        events = self._actors.receive(seconds)
        # Ray restarts neither, and its calls would block for a minute or for ever.
        for pid, name in self._ray_servers.items():
            if processes.has_exited(pid):
                raise RunError(f"lost the embedded Ray: its {name} died")
        if self._warning:
            events.append(ClusterWarning(self._warning))
            self._warning = None
        for event in list(events):
            if isinstance(event, NodeJoined):
                if self._leases:
                    self._leases.add_node(event.node)
                else:
                    events.append(GpusLeased(event.node))
            elif isinstance(event, NodeLost):
                if self._actors.failed_starts[event.name] >= MAX_FAILED_STARTS:
                    raise RunError(f"the embedded Ray cannot start an actor: {event.reason}")
                if self._leases:
                    self._leases.drop_node(event.name)
        return events

    def lease(self, waiting: Mapping[Demand, int], busy_gpus: BusyGpus) -> list[ClusterEvent]:
        return self._leases.adjust(waiting, busy_gpus) if self._leases else []

    def stop(self) -> None:
        self._actors.stop()

    def close(self) -> None:
        if self._leases:
            self._leases.close()


def _constant(node: Node) -> Callable[[object], Node]:
    return lambda response: node


class _GpuLocks:
    """A lease request that takes a machine-wide lock on each GPU's UUID."""

    def __init__(self, nodes: Sequence[Node], uuids: Mapping[Gpu, str], bundles: Bundles) -> None:
        self._nodes, self._uuids = nodes, uuids
        self._bundles = sorted(bundles, key=lambda bundle: bundle.width, reverse=True)
        self._locks: list[socket.socket] = []
        self._granted: dict[str, tuple[Gpu, ...]] = {}

    def poll(self) -> GpusByNode | None:
        if self._granted:
            return self._granted
        for bundle in self._bundles:
            for node in self._nodes:
                is_open = node.name not in self._granted and node.name not in bundle.unfit_nodes
                if is_open and (gpus := self._lock(node, bundle.width)):
                    self._granted[node.name] = gpus
                    break
            else:
                self.release()
                return None
        return self._granted

    def release(self) -> None:
        self._granted = {}
        while self._locks:
            self._locks.pop().close()

    def _lock(self, node: Node, width: int) -> tuple[Gpu, ...]:
        """Lock this many of the node's GPUs, or none."""
        locks: dict[Gpu, socket.socket] = {}
        for gpu in node.gpus:
            if len(locks) < width and (lock := claim(self._uuids[gpu])):
                locks[gpu] = lock
        if len(locks) == width:
            self._locks += locks.values()
            return tuple(locks)
        for lock in locks.values():
            lock.close()
        return ()
