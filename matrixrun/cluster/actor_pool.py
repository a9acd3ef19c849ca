"""The run's actors, one per node: starting them, speaking to them, and noticing their loss."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from matrixrun.cluster import actor
from matrixrun.cluster.interface import ClusterEvent, NodeJoined, NodeLost, NodeMessage
from matrixrun.core.errors import RunError
from matrixrun.core.logs import PACKAGE_LOGGER
from matrixrun.core.machine import Node
from matrixrun.node.log_forwarding import LogMessage
from matrixrun.node.messages import FilePart, TaskRequest

_POLL_SECONDS = 0.5
# Longer than a node waits for the runner, so that its attempts have ended before they run elsewhere.
_SILENT_FOR = 90.0
MAX_FAILED_STARTS = 3


def start_actor(ray_node: str | None, code: bytes | None) -> Any:
    ray.cloudpickle.register_pickle_by_value(actor)
    where = NodeAffinitySchedulingStrategy(ray_node, soft=False) if ray_node else "DEFAULT"
    options = {"num_cpus": 0, "max_concurrency": 4, "scheduling_strategy": where, "enable_task_events": False}
    return ray.remote(**options)(actor.NodeActor).remote(code, PACKAGE_LOGGER.getEffectiveLevel())


@dataclass
class _Link:
    """`describe` makes the node from the answer to `open`. It is None once the node has joined."""

    name: str
    handle: Any
    describe: Callable[[Any], Node] | None
    asked: float


class ActorPool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._links: dict[str, _Link] = {}
        self._awaited: dict[Any, _Link] = {}
        # Their next poll is held back a moment, so that it can carry the orders that their news leads to.
        self._unpolled: dict[str, _Link] = {}
        self.failed_starts: Counter[str] = Counter()

    def __contains__(self, name: str) -> bool:
        return name in self._links

    def open(self, name: str, handle: Any, opened: Any, describe: Callable[[Any], Node]) -> None:
        self._awaited[opened] = self._links[name] = _Link(name, handle, describe, time.monotonic())

    def send(self, node: str, orders: Sequence[TaskRequest]) -> None:
        # An order that cannot be delivered means a dead actor, which the next poll reports.
        if node in self._unpolled:
            self._poll(node, orders)
        elif link := self._links.get(node):
            link.handle.accept.remote(orders)

    def stop(self) -> None:
        for link in self._links.values():
            link.handle.stop.remote()

    def receive(self, seconds: float) -> list[ClusterEvent]:
        for node in list(self._unpolled):
            self._poll(node, ())
        if not self._awaited:
            time.sleep(seconds)
            return []
        ready, rest = ray.wait(list(self._awaited), timeout=seconds)
        if ready and rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        news = [each for reference in ready for each in self._read(reference)]
        for link in [link for link in self._links.values() if time.monotonic() - link.asked > _SILENT_FOR]:
            news.append(self.lose(link.name, f"it has not answered for {_SILENT_FOR:g} s"))
        return news

    def lose(self, name: str, why: str) -> NodeLost:
        link = self._links.pop(name)
        self._unpolled.pop(name, None)
        self._awaited = {reference: other for reference, other in self._awaited.items() if other is not link}
        self.failed_starts[name] += link.describe is not None
        ray.kill(link.handle)
        return NodeLost(name, why)

    def close(self) -> None:
        for name in list(self._links):
            self.lose(name, "the run is over")

    def _poll(self, node: str, orders: Sequence[TaskRequest]) -> None:
        link = self._unpolled.pop(node)
        self._awaited[link.handle.collect.remote(_POLL_SECONDS, orders)] = link

    def _read(self, reference: Any) -> list[ClusterEvent]:
        link = self._awaited.pop(reference)
        try:
            answer = ray.get(reference)
        except ray.exceptions.RayError as error:
            return [self.lose(link.name, explain(error))]
        self._unpolled[link.name] = link
        link.asked = time.monotonic()
        if describe := link.describe:
            link.describe = None
            return [NodeJoined(describe(answer))]
        events: list[ClusterEvent] = []
        for message in answer:
            match message:
                case FilePart():
                    self._store(message)
                case LogMessage():
                    logging.getLogger(message.logger).log(message.level, "[%s] %s", link.name, message.text)
                case _:
                    events.append(NodeMessage(link.name, message))
        return events

    def _store(self, part: FilePart) -> None:
        path = self._folder / part.path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if part.offset else "wb") as file:
                file.write(part.data)
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}") from error


def explain(error: Exception) -> str:
    """Ray's texts run over many lines, of which the last says the most."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1][:300] if lines else type(error).__name__
