"""The supervisor of an engine that several cells use in turn. Each has its own log, timeouts and metrics."""

import contextlib
import dataclasses
import json
import os
import resource
import socket
import time
from pathlib import Path

from matrixrun.cell import channel, json_lines, next_cell, processes
from matrixrun.core.attempt import Ending
from matrixrun.core.cause import Cause
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.node.log import Log
from matrixrun.node.masking import mask_files
from matrixrun.node.messages import EngineIdle, StopEngine, TaskResult
from matrixrun.node.supervisor import Supervisor
from matrixrun.node.supervisor_messages import ProcessSpec
from matrixrun.node.watchdog import Watchdog


class SharingSupervisor(Supervisor):
    """After each workload that passes, asks the agent whether another attempt follows.

    The engine is stopped within its last attempt, which therefore has its leaks.
    """

    def __init__(
        self, connection: socket.socket, spec: ProcessSpec, patterns: ErrorPatterns, warm: bool
    ) -> None:
        self._pipe_path, self._first_spec, self._patterns = f"{spec.scratch}/next-cell", spec, patterns
        self._done: channel.WorkloadDone | None = None
        self._earlier_cpu_seconds = 0.0  # What the engine had used when this attempt began.
        variables = {**spec.variables, next_cell.PIPE_VARIABLE: self._pipe_path}
        super().__init__(connection, dataclasses.replace(spec, variables=variables), patterns, warm)
        # The pipe is opened for reading too, so that this does not wait for the cell to open it.
        self._pipe = os.open(self._pipe_path, os.O_RDWR)

    def _fork(self) -> tuple[int, int]:
        os.mkfifo(self._pipe_path, 0o600)
        return super()._fork()

    def _on_message(self, message: channel.CellMessage) -> None:
        super()._on_message(message)
        if isinstance(message, channel.WorkloadDone):
            self._done = message

    def _watch(self) -> None:
        super()._watch()
        if not (done := self._done) or self._status is not None or self._interrupted:
            return
        self._done = None
        self._drain_output()
        self._monitor.sample_memory_soon()
        self._scan_processes(time.monotonic())
        # An engine that has just lost a process is given no other cell.
        following = None if self._watchdog.has_fault else self._ask_for_next(done)
        if following:
            self._begin_attempt(following)
        # The wait for the runner counts against no timeout.
        self._watchdog = Watchdog(self._spec.timeout, time.monotonic())
        os.write(self._pipe, json_lines.encode(following.variables if following else None))

    def _ask_for_next(self, done: channel.WorkloadDone) -> ProcessSpec | None:
        """Send the attempt's result so far, and wait for the runner to check its answers."""
        self._notes += mask_files(self._spec.path_prefix, self._spec.secrets)
        result = self._task_result("passed", None)
        self._send(EngineIdle(dataclasses.replace(result, metrics={**result.metrics, **done.metrics})))
        line = b""
        with contextlib.suppress(ConnectionError), self._connection.makefile("rb") as stream:
            line = stream.readline()
        if not line.endswith(b"\n"):
            self._interrupted = True
            return None
        reply: ProcessSpec | StopEngine = json_lines.decode(line, ProcessSpec | StopEngine)
        return reply if isinstance(reply, ProcessSpec) else None

    def _begin_attempt(self, spec: ProcessSpec) -> None:
        self._drain_output()
        self._log.close(None)
        self._spec, self._start, self._phase = spec, time.time(), spec.phase
        self._log = Log(f"{spec.path_prefix}.log", spec.log_cap, spec.secrets, self._patterns)
        self._error_count, self._fatal_error_count, self._child_death = 0, 0, None
        self._leaks, self._notes = [], []
        self._monitor.peak_memory, self._earlier_cpu_seconds = 0, _cpu_seconds()
        Path(spec.cell_file).write_text(json.dumps(spec.config))

    def _clean_up(self, report_leaks: bool) -> None:
        super()._clean_up(report_leaks)
        # The engine's own processes have kept the first attempt's MATRIXRUN_OUT.
        if (first := self._first_spec).task_id != self._spec.task_id:
            self._notes += mask_files(first.path_prefix, first.secrets)

    def _task_result(self, ending: Ending, cause: Cause | None) -> TaskResult:
        result = super()._task_result(ending, cause)
        seconds = round(max(_cpu_seconds() - self._earlier_cpu_seconds, 0), 3)
        return dataclasses.replace(result, metrics={**result.metrics, "cpu_seconds": seconds})


def _cpu_seconds() -> float:
    """Return the time that all descendants have used, whether they have ended or not."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    ticks = sum(each.cpu_time + each.children_cpu_time for each in processes.descendants(os.getpid()))
    return usage.ru_utime + usage.ru_stime + ticks / os.sysconf("SC_CLK_TCK")
