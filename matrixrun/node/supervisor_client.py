"""The agent's end of the connections to supervisors."""

import contextlib
import dataclasses
import logging
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import assert_never

from matrixrun.cell import json_lines
from matrixrun.cell.channel import PhaseStarted
from matrixrun.core.attempt import Slowdown
from matrixrun.core.cause import Cause
from matrixrun.node.fork_server_pool import ForkServerPool, ServerSpec
from matrixrun.node.messages import Phase, TaskResult
from matrixrun.node.supervisor_messages import (
    ProcessSpec,
    SupervisorFailed,
    SupervisorMessage,
    SupervisorStarted,
    decode_supervisor_message,
)

logger = logging.getLogger(__name__)

_MIN_IMPORT_TIMEOUT = 60.0
_MAX_IMPORT_TIMEOUT = 600.0


class SupervisorClient:
    """Runs processes under supervisors. Several threads may call `run` at once."""

    def __init__(
        self,
        servers: ForkServerPool,
        on_started: Callable[[int, int], None],  # It gets the task's id and the supervisor's pid.
        on_phase: Callable[[Phase], None],
    ) -> None:
        self._servers, self._on_started, self._on_phase = servers, on_started, on_phase
        self._connections: set[socket.socket] = set()
        self.stopped = False

    def run(self, server: ServerSpec, spec: ProcessSpec) -> TaskResult:
        """Run one process, and return when its whole tree is gone."""
        start = time.time()
        slowdowns: tuple[Slowdown, ...] = ()
        problem = "the attempt's supervisor was killed"
        with self._servers.connect(server) as (connection, folder), contextlib.suppress(ConnectionError):
            for message in self._exchange(connection, spec, folder):
                match message:
                    case SupervisorStarted(pid=pid, cold_reason=reason, import_seconds=seconds):
                        self._on_started(spec.task_id, pid)
                        if spec.warm and reason:
                            logger.info("Task %d starts cold: %s", spec.task_id, reason)
                            slowdowns = (Slowdown(path="warm_start", reason=reason, seconds=seconds),)
                    case PhaseStarted(name):
                        self._on_phase(Phase(spec.task_id, name))
                    case SupervisorFailed(error):
                        problem = error
                    case TaskResult(leaks=leaks, notes=notes):
                        return dataclasses.replace(
                            message, leaks=tuple(leaks), notes=tuple(notes), slowdowns=slowdowns
                        )
                    case _:
                        assert_never(message)
        if self.stopped:
            return TaskResult(id=spec.task_id, start=start, end=start, ending="interrupted")
        cause = Cause(type="SupervisorLost", message=problem, kind="crash")
        return TaskResult(
            id=spec.task_id, start=start, end=start, ending="error", cause=cause, warm=spec.warm
        )

    def interrupt_running(self) -> None:
        """Make each supervisor end its task. It still sends a result."""
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        """Interrupt the running tasks, and any that start later."""
        self.stopped = True
        self.interrupt_running()

    def _exchange(
        self, connection: socket.socket, spec: ProcessSpec, folder: Path
    ) -> Iterator[SupervisorMessage]:
        """Send the spec, and yield the supervisor's messages until it closes the connection."""
        if problem := self._wait_for_server(connection, spec, folder):
            yield SupervisorFailed(problem)
            return
        connection.sendall(json_lines.encode(spec))
        self._connections.add(connection)
        try:
            if self.stopped:
                self.interrupt_running()
            with connection.makefile("rb") as stream:
                yield from (decode_supervisor_message(line) for line in stream if line.endswith(b"\n"))
        finally:
            self._connections.discard(connection)

    def _wait_for_server(self, connection: socket.socket, spec: ProcessSpec, folder: Path) -> str | None:
        """Wait for the fork server to finish its imports. Return what went wrong, if it does not."""
        timeout = _MAX_IMPORT_TIMEOUT
        if spec.warm and spec.timeout.total:
            timeout = max(_MIN_IMPORT_TIMEOUT, min(spec.timeout.total, timeout))
        deadline = time.monotonic() + timeout
        connection.settimeout(0.2)
        while not self.stopped and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                with contextlib.suppress(ConnectionError):
                    if connection.recv(1, socket.MSG_PEEK):
                        connection.settimeout(None)
                        return None
                output = (folder / "log").read_bytes()[-400:].decode(errors="replace").strip()
                return "the fork server exited" + (f" with this output: {output}" if output else "")
        self._servers.retire(folder)
        return "the fork server did not finish its imports"
