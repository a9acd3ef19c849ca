"""Starts one actor on each node, polls it for messages, and detects its loss."""

import logging
import math
import pickle
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from matrixrun.cluster import actor
from matrixrun.cluster.interface import ClusterEvent, NodeJoined, NodeLost, NodeMessage, NodeUnresponsive
from matrixrun.core.errors import RunError
from matrixrun.core.logs import PACKAGE_LOGGER
from matrixrun.core.machine import Node
from matrixrun.node.log_forwarding import LogMessage
from matrixrun.node.messages import FilePart, Request

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_UNRESPONSIVE_AFTER = 5.0
MAX_FAILED_STARTS = 3


def start_actor(ray_node: str | None, code: bytes | None) -> Any:
    ray.cloudpickle.register_pickle_by_value(actor)
    strategy = NodeAffinitySchedulingStrategy(ray_node, soft=False) if ray_node else "DEFAULT"
    options = {
        "num_cpus": 0,
        "max_concurrency": 4,
        "scheduling_strategy": strategy,
        "enable_task_events": False,
    }
    return ray.remote(**options)(actor.NodeActor).remote(code, PACKAGE_LOGGER.getEffectiveLevel())


@dataclass
class _Connection:
    name: str
    handle: Any
    make_node: Callable[[Any], Node] | None  # Takes the result of `start_agent`. None once the node joins.
    last_response: float
    polled_at: float = math.inf  # When the poll that is pending was sent.


class ActorPool:
    """The run's actors by node name. Files that they send are written under `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._connections: dict[str, _Connection] = {}
        self._pending_calls: dict[Any, _Connection] = {}
        # After a response, the next poll is delayed so that it can carry the dispatcher's new requests.
        self._unpolled: dict[str, _Connection] = {}
        self.failed_starts: Counter[str] = Counter()

    def __contains__(self, name: str) -> bool:
        return name in self._connections

    def add(self, name: str, handle: Any, started: Any, make_node: Callable[[Any], Node]) -> None:
        """Track an actor. Its node joins when `started`, the pending call of `start_agent`, returns."""
        connection = _Connection(name, handle, make_node, time.monotonic())
        self._pending_calls[started] = self._connections[name] = connection

    def send(self, node: str, requests: Sequence[Request]) -> None:
        # A request that cannot be delivered means a dead actor, which the next poll reports.
        if node in self._unpolled:
            self._poll(node, requests)
        elif connection := self._connections.get(node):
            connection.handle.accept.remote(requests)

    def stop(self) -> None:
        for connection in self._connections.values():
            connection.handle.stop.remote()

    def receive(self, seconds: float) -> list[ClusterEvent]:
        for node in list(self._unpolled):
            self._poll(node, ())
        if not self._pending_calls:
            time.sleep(seconds)
            return []
        ready, rest = ray.wait(list(self._pending_calls), timeout=seconds)
        if ready and rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        events = [event for ref in ready for event in self._handle_response(ref)]
        for name, connection in list(self._connections.items()):
            if time.monotonic() - connection.last_response > actor.RESPONSE_TIMEOUT:
                events.append(self.drop(name, f"it has not answered for {actor.RESPONSE_TIMEOUT:g} s"))
        return events

    def unresponsive(self) -> list[NodeUnresponsive]:
        """Call this right after `receive`, so that an answer that waits to be read does not count as late."""
        now = time.monotonic()
        return [
            NodeUnresponsive(connection.name, now - connection.polled_at)
            for connection in self._pending_calls.values()
            if now - connection.polled_at > _UNRESPONSIVE_AFTER
        ]

    def drop(self, name: str, reason: str) -> NodeLost:
        logger.info("Dropped node %s: %s", name, reason)
        connection = self._connections.pop(name)
        self._unpolled.pop(name, None)
        self._pending_calls = {
            ref: other for ref, other in self._pending_calls.items() if other is not connection
        }
        if connection.make_node:
            self.failed_starts[name] += 1
        ray.kill(connection.handle)
        return NodeLost(name, reason)

    def close(self) -> None:
        for name in list(self._connections):
            self.drop(name, "the run is over")

    def _poll(self, node: str, requests: Sequence[Request]) -> None:
        connection = self._unpolled.pop(node)
        call = connection.handle.collect.remote(_POLL_SECONDS, pickle.dumps(requests))
        self._pending_calls[call], connection.polled_at = connection, time.monotonic()

    def _handle_response(self, ref: Any) -> list[ClusterEvent]:
        connection = self._pending_calls.pop(ref)
        try:
            response = ray.get(ref)
        except ray.exceptions.RayError as error:
            return [self.drop(connection.name, summarize_error(error))]
        self._unpolled[connection.name] = connection
        connection.last_response = time.monotonic()
        if make_node := connection.make_node:
            connection.make_node = None
            logger.info("Node %s joined", connection.name)
            return [NodeJoined(make_node(response))]
        events: list[ClusterEvent] = []
        for message in pickle.loads(response):
            match message:
                case FilePart():
                    self._write_file_part(message)
                case LogMessage():
                    logging.getLogger(message.logger).log(
                        message.level, "[%s] %s", connection.name, message.text
                    )
                case _:
                    events.append(NodeMessage(connection.name, message))
        return events

    def _write_file_part(self, part: FilePart) -> None:
        path = self._folder / part.path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if part.offset else "wb") as file:
                file.write(part.data)
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}") from error


def summarize_error(error: Exception) -> str:
    """Return the last line of a Ray error, which holds the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1][:300] if lines else type(error).__name__
