"""The agent's end of the connections to supervisors."""

import contextlib
import dataclasses
import logging
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import assert_never

from matrixrun.cell import json_lines, processes
from matrixrun.cell.channel import PhaseStarted
from matrixrun.core.attempt import Slowdown
from matrixrun.core.cause import Cause
from matrixrun.node import guards
from matrixrun.node.folders import full_folder_cause, remove_tree
from matrixrun.node.fork_server_pool import ForkServerPool, ServerSpec
from matrixrun.node.masking import mask_files
from matrixrun.node.messages import EngineIdle, Phase, StopEngine, TaskResult
from matrixrun.node.part_messages import PartSilence
from matrixrun.node.supervisor_messages import (
    ProcessSpec,
    SupervisorFailed,
    SupervisorHeartbeat,
    SupervisorMessage,
    SupervisorStarted,
    decode_supervisor_message,
)
from matrixrun.node.terminal_messages import InputWanted, TerminalInput, TerminalOutput

logger = logging.getLogger(__name__)

_MIN_IMPORT_TIMEOUT = 60.0
_MAX_IMPORT_TIMEOUT = 600.0
_CHECK_INTERVAL = 1.0
_STOPPED_TIMEOUT = 3.0


class SupervisorClient:
    """Runs processes under supervisors. Several threads may call `run` at once."""

    def __init__(
        self,
        servers: ForkServerPool,
        on_started: Callable[[int, int], None],  # Called with the task's id and the supervisor's pid.
        on_message: Callable[[Phase | TerminalOutput | InputWanted | PartSilence], None],
    ) -> None:
        self._servers, self._on_started, self._on_message = servers, on_started, on_message
        self._connections: dict[int, socket.socket] = {}  # By task id.
        self.stopped = False

    def run(
        self,
        server: ServerSpec,
        spec: ProcessSpec,
        on_idle: Callable[[ProcessSpec, TaskResult], ProcessSpec | None] = lambda spec, result: None,
    ) -> TaskResult:
        """Run one process, and return when its whole tree is gone.

        `on_idle` returns the attempt that gets a shared engine next. The result is that of the last one.
        """
        start = time.time()
        slowdowns: tuple[Slowdown, ...] = ()
        problem, started = "the attempt's supervisor was killed", False
        with self._servers.connect(server) as (connection, folder), contextlib.suppress(ConnectionError):
            for message in self._exchange(connection, spec, folder):
                match message:
                    case SupervisorStarted(pid=pid, cold_reason=reason, import_seconds=seconds):
                        started = True
                        self._on_started(spec.task_id, pid)
                        if spec.warm and reason:
                            logger.info("Task %d starts cold: %s", spec.task_id, reason)
                            slowdowns = (Slowdown(path="warm_start", reason=reason, seconds=seconds),)
                    case PhaseStarted(name):
                        self._on_message(Phase(spec.task_id, name))
                    case TerminalOutput() | InputWanted() | PartSilence():
                        self._on_message(message)
                    case SupervisorHeartbeat():
                        pass
                    case SupervisorFailed(error):
                        problem = error
                    case EngineIdle(result):
                        if following := on_idle(spec, _completed(result, slowdowns)):
                            spec, slowdowns = following, ()
                        _reply(connection, following or StopEngine(result.id))
                    case TaskResult():
                        return _completed(message, slowdowns)
                    case _:
                        assert_never(message)
        lost = Cause(type="SupervisorLost", message=problem, kind="crash")
        cause = full_folder_cause(str(folder)) or lost
        # A supervisor that is lost has done neither of these.
        notes = tuple(mask_files(spec.path_prefix, spec.secrets))
        remove_tree(spec.scratch)
        if self.stopped or (not started and _is_told_to_end(spec)):
            return TaskResult(id=spec.task_id, start=start, end=start, ending="interrupted", notes=notes)
        return TaskResult(
            id=spec.task_id, start=start, end=start, ending="error", cause=cause, warm=spec.warm, notes=notes
        )

    def send_input(self, message: TerminalInput) -> None:
        """Pass input to a debugged task, unless it has ended."""
        if connection := self._connections.get(message.id):
            with contextlib.suppress(OSError):
                connection.sendall(json_lines.encode(message))

    def interrupt_running(self) -> None:
        """Make each supervisor end its task. It still sends a result."""
        for connection in list(self._connections.values()):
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
        connection.settimeout(SupervisorHeartbeat.timeout)
        connection.sendall(json_lines.encode(spec))
        self._connections[spec.task_id] = connection
        try:
            if self.stopped:
                self.interrupt_running()
            yield from _receive(connection)
        finally:
            del self._connections[spec.task_id]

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
                        return None
                output = (folder / "log").read_bytes()[-400:].decode(errors="replace").strip()
                return "the fork server exited" + (f" with this output: {output}" if output else "")
            if _is_told_to_end(spec):
                return "the part was ended before it started"
            guards.resume(folder)
        self._servers.retire(folder)
        return "the fork server did not finish its imports"


def _is_told_to_end(spec: ProcessSpec) -> bool:
    return spec.end_file is not None and Path(spec.end_file).exists()


def _completed(result: TaskResult, slowdowns: tuple[Slowdown, ...]) -> TaskResult:
    """Add what only the agent knows, and restore the tuples that JSON has made lists."""
    leaks, notes, tests = tuple(result.leaks), tuple(result.notes), tuple(result.tests)
    return dataclasses.replace(result, leaks=leaks, notes=notes, tests=tests, slowdowns=slowdowns)


def _reply(connection: socket.socket, message: ProcessSpec | StopEngine) -> None:
    connection.settimeout(SupervisorHeartbeat.timeout)
    # A supervisor that has been interrupted reads no more, and still sends its result.
    with contextlib.suppress(OSError):
        connection.sendall(json_lines.encode(message))
    connection.settimeout(_CHECK_INTERVAL)


def _receive(connection: socket.socket) -> Iterator[SupervisorMessage]:
    """Yield a supervisor's messages until the connection closes. Kill its tree if it is stopped or stuck."""
    connection.settimeout(_CHECK_INTERVAL)
    supervisor, unfinished, timeout = None, b"", SupervisorHeartbeat.timeout
    # The durations are counted in checks and not by the clock, which runs on while the job is suspended.
    silent_for = stopped_for = 0.0
    while silent_for < timeout and stopped_for < _STOPPED_TIMEOUT:
        try:
            data = connection.recv(1 << 16)
        except TimeoutError:
            current = supervisor and processes.get_process(supervisor.pid)
            silent_for += _CHECK_INTERVAL
            stopped_for = stopped_for + _CHECK_INTERVAL if current and current.stopped else 0.0
            continue
        if not data:
            return
        *lines, unfinished = (unfinished + data).split(b"\n")
        for message in map(decode_supervisor_message, lines):
            silent_for = 0.0
            if isinstance(message, SupervisorStarted):
                supervisor = processes.get_process(message.pid)
            elif isinstance(message, SupervisorHeartbeat):
                timeout = message.timeout
            yield message
    if supervisor:
        processes.kill_tree(supervisor)
    state = "was stopped" if stopped_for else f"did not respond for {timeout:g} s"
    yield SupervisorFailed(f"the attempt's supervisor {state}, so it was killed")
