"""The cluster of a run without `cluster.address`: a private Ray on this machine."""

import contextlib
import dataclasses
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from matrixrun.cluster.interface import Cluster, ClusterEvent, GpusLeased, NodeJoined, NodeLost
from matrixrun.cluster.leases import Leases
from matrixrun.cluster.local_machine import LocalMachine
from matrixrun.cluster.ray_session import private_ray
from matrixrun.core.cell import Config
from matrixrun.core.errors import RunError
from matrixrun.core.machine import Gpu, Node
from matrixrun.node.folders import make_work_folder
from matrixrun.node.janitor import Janitor
from matrixrun.node.launch import prestart_servers
from matrixrun.node.locks import claim
from matrixrun.node.messages import NodeSetup, TaskRequest
from matrixrun.scheduler.demand import Demand


@contextlib.contextmanager
def embedded_cluster(
    machine: LocalMachine, nodes: Sequence[Node], setup: NodeSetup, first: Sequence[Config]
) -> Iterator[Cluster]:
    """`first` are the configs that will start first. Their fork servers start now, while Ray does."""
    with contextlib.ExitStack() as stack:
        try:
            work = make_work_folder()
        except OSError as error:
            raise RunError(f"cannot make a temp folder: {error}") from error
        janitor = stack.enter_context(contextlib.closing(Janitor(work)))
        setups = {node: dataclasses.replace(setup, work=f"{work}/n{i}") for i, node in enumerate(nodes)}
        for each in setups.values():
            Path(each.work).mkdir()
        stack.enter_context(contextlib.closing(prestart_servers(setups[nodes[0]], first)))
        stack.enter_context(private_ray(work, janitor))
        yield stack.enter_context(contextlib.closing(_Embedded(machine, setups)))


class _Embedded:
    def __init__(self, machine: LocalMachine, setups: Mapping[Node, NodeSetup]) -> None:
        from matrixrun.cluster.actor_pool import ActorPool

        self._setups = setups
        node, setup = next(iter(setups.items()))
        self._actors = ActorPool(Path(setup.folder or ""))
        # Nobody else uses this Ray, so the only rivals are other runs on the machine, and only for real GPUs.
        cards = {gpu: machine.cards[gpu.id].uuid for gpu in node.gpus} if machine.cards else {}
        rival = "another matrixrun on this machine holds them"
        self._leases = Leases(lambda width: _Claims(node.name, cards, width), rival) if cards else None

    def send(self, node: str, orders: Sequence[TaskRequest]) -> None:
        self._actors.send(node, orders)

    def receive(self, seconds: float) -> list[ClusterEvent]:
        from matrixrun.cluster.actor_pool import MAX_FAILED_STARTS, start_actor

        for node, setup in self._setups.items():
            if node.name not in self._actors:
                handle = start_actor(None, None)
                self._actors.open(node.name, handle, handle.open.remote(setup, None), _always(node))
        news = self._actors.receive(seconds)
        for each in list(news):
            if isinstance(each, NodeJoined):
                self._leases.add_node(each.node) if self._leases else news.append(GpusLeased(each.node))
            elif isinstance(each, NodeLost):
                if self._actors.failed_starts[each.name] >= MAX_FAILED_STARTS:
                    raise RunError(f"the embedded Ray cannot start an actor: {each.why}")
                if self._leases:
                    self._leases.drop_node(each.name)
        return news

    def lease(self, waiting: Mapping[Demand, int], taken: Callable[[str], set[str]]) -> list[ClusterEvent]:
        return self._leases.adjust(waiting, taken) if self._leases else []

    def stop(self) -> None:
        self._actors.stop()

    def close(self) -> None:
        if self._leases:
            self._leases.close()


def _always(node: Node) -> Callable[[object], Node]:
    return lambda answer: node


class _Claims:
    def __init__(self, node: str, cards: Mapping[Gpu, str], width: int) -> None:
        self._node, self._cards, self._width = node, cards, width
        self._held: dict[Gpu, socket.socket] = {}

    def granted(self) -> tuple[str, tuple[Gpu, ...]] | None:
        for gpu, uuid in self._cards.items():
            if len(self._held) < self._width and (holder := claim(uuid)):
                self._held[gpu] = holder
        if len(self._held) == self._width:
            return self._node, tuple(self._held)
        self.give_back()
        return None

    def give_back(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
