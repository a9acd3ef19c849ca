"""The parent process of one task. It captures the log, enforces the timeouts, and cleans up afterwards."""

import contextlib
import dataclasses
import fcntl
import json
import os
import resource
import select
import signal
import socket
import time
from pathlib import Path
from typing import assert_never

from matrixrun.cell import channel, json_lines, processes
from matrixrun.core.attempt import Ending, Leak
from matrixrun.core.cause import Cause
from matrixrun.core.files import atomic_write
from matrixrun.core.masking import Masker
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.node import exit_status
from matrixrun.node.cell_process import run_child
from matrixrun.node.folders import full_folder_cause, remove_tree
from matrixrun.node.log import Log
from matrixrun.node.masking import mask_files
from matrixrun.node.messages import TaskResult
from matrixrun.node.part_watch import PartWatch
from matrixrun.node.process_monitor import ProcessMonitor
from matrixrun.node.pytest_results import PytestResults
from matrixrun.node.shared_memory import SharedMemory
from matrixrun.node.stacks import dump_stacks
from matrixrun.node.supervisor_messages import ProcessSpec, SupervisorHeartbeat, SupervisorMessage
from matrixrun.node.terminal import Terminal
from matrixrun.node.watchdog import Alarm, Watchdog

_POLL_INTERVAL = 0.2
_SHUTDOWN_GRACE = 2.0  # For children to exit by themselves after the main process.
_SIGTERM_GRACE = 2.0
_RECENT_ERROR = 2 * _SHUTDOWN_GRACE  # An error explains a death that follows within this time.
_PIPE_SIZE = 1 << 18
_F_SETPIPE_SZ = 1031  # A Python built against an old C library, as conda's are, lacks the name.
_MAX_LEAKS = 20
_MAX_MESSAGE_BYTES = 1 << 22
_HEARTBEAT_INTERVAL = 5.0
# Dumping stacks, and masking and removing large files, send no heartbeats meanwhile.
_SLOW_STEP_TIMEOUT = 600.0


class Supervisor:
    """Forks the task's main process, and watches its tree until `run` returns.

    The task is interrupted when the agent closes the connection, which also happens if the agent dies.
    """

    def __init__(
        self, connection: socket.socket, spec: ProcessSpec, patterns: ErrorPatterns, warm: bool
    ) -> None:
        self._connection, self._spec, self._warm = connection, spec, warm
        os.setsid()
        processes.become_subreaper()
        self._signals = processes.SignalPipe(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self._shm = SharedMemory()
        Path(spec.scratch).mkdir()
        Path(spec.temp_folder).mkdir()
        Path(spec.cell_file).write_text(json.dumps(spec.config))
        self._channel = os.open(spec.channel_file, os.O_RDONLY | os.O_CREAT, 0o600)
        self._log = Log(f"{spec.path_prefix}.log", spec.log_cap, spec.secrets, patterns)
        self._tests = PytestResults(f"{spec.path_prefix}.log", spec.secrets, patterns)
        self._start = time.time()
        self._watchdog = Watchdog(spec.timeout, time.monotonic(), has_peers=spec.end_file is not None)
        self._part = PartWatch(spec.task_id, spec.end_file, patterns, self._send) if spec.end_file else None
        self._terminal = spec.terminal and Terminal(spec.terminal, spec.task_id, spec.secrets, self._send)
        self._output, self._pid = self._fork()
        self._poller = select.poll()
        for descriptor in (self._output, self._signals.reader, connection.fileno()):
            self._poller.register(descriptor, select.POLLIN)
        self._phase = spec.phase
        self._partial_message = b""
        self._result: channel.Result | None = None
        self._status: int | None = None  # The main process's wait status, once it has exited.
        self._has_children, self._interrupted = True, False
        self._monitor = ProcessMonitor(self._pid, time.monotonic() + _POLL_INTERVAL)
        self._heartbeat_at = time.monotonic()
        self._error_count, self._fatal_error_count, self._last_error_at = 0, 0, 0.0
        self._child_death: Cause | None = None
        self._child_death_at = 0.0
        self._has_malformed_message = False
        self._leaks: list[Leak] = []
        self._notes: list[str] = []

    def run(self) -> None:
        alarm = self._wait()
        stopped_at = time.time()
        ending, cause = self._classify(alarm)
        if self._tests.has_errors:
            summary = self._tests.find_causes(self._log.cause())
            # A crash or a timeout that follows a test's error remains the attempt's cause.
            cause = summary if self._result and cause == self._result.cause else cause
        if cause and (full := full_folder_cause(self._spec.scratch)):
            self._notes.append(f"When it ended, {full.message}.")
            # A full disk shows as SIGBUS in a process that maps a file, or as a missing result.
            cause = full if cause.kind == "crash" or cause.type == "NoResult" else cause
        was_only_told_to_end = alarm and alarm.limit == "failure" and not cause
        for_runner = self._part.describe(cause, stopped_at) if self._part and not was_only_told_to_end else {}
        # A cell that was cut short had no chance to clean up, so what it leaves is not a leak.
        self._clean_up(report_leaks=not self._interrupted and (alarm is None or alarm.limit == "exit"))
        if self._terminal:
            self._terminal.flush()
        cause = self._log.close(cause)
        # A session that ends by itself sends a result, and `find_causes` has accounted for its errors.
        if cause and (not self._result or cause.kind == "hang"):
            cause, notes = self._tests.fail_running_test(cause)
            self._notes += notes
        self._notes += mask_files(self._spec.path_prefix, self._spec.secrets)
        if self._log.write_error:
            self._notes.append(f"The log is incomplete: {self._log.write_error}.")
        self._send(dataclasses.replace(self._task_result(ending, cause), **for_runner))

    def _fork(self) -> tuple[int, int]:
        """Start the main process. Return the descriptor of its output, and its pid."""
        terminal = self._terminal
        reader, writer = (terminal.reader, terminal.writer) if terminal else os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(reader, _F_SETPIPE_SZ, _PIPE_SIZE)
        if not (pid := os.fork()):
            if terminal:
                terminal.connect_input()
            # A cell that kept the connection open would hide the supervisor's death from the agent.
            for descriptor in (self._connection.detach(), reader, self._channel):
                os.close(descriptor)
            self._signals.close()
            run_child(self._spec, writer, self._warm)
        if not terminal:
            os.close(writer)
        self._shm.observe([pid])
        return reader, pid

    def _wait(self) -> Alarm | None:
        """Wait until the main process exits, the task is interrupted, or the watchdog raises an alarm."""
        while self._status is None and not self._interrupted:
            if self._part:
                self._part.update(self._watchdog, self._phase, time.monotonic())
            if alarm := self._watchdog.alarm(time.monotonic()):
                return alarm
            self._watch()
        return None

    def _watch(self) -> None:
        self._poll(_POLL_INTERVAL)
        self._check_for_faults()

    def _poll(self, seconds: float) -> bool:
        """Handle output, signals, exits and messages, waiting up to `seconds`. Return True after output."""
        chunk = b""
        if self._terminal:
            self._terminal.write_input()
        for descriptor, _ in self._poller.poll(seconds * 1000):
            if descriptor == self._signals.reader:
                self._interrupted |= bool(self._signals.read() - {signal.SIGCHLD})
            elif descriptor != self._output:
                self._read_connection()
            elif chunk := self._terminal.read_output() if self._terminal else os.read(descriptor, _PIPE_SIZE):
                self._log.write(chunk)
                if self._part:
                    self._part.on_output(chunk)
                self._watchdog.on_output(chunk, time.monotonic())
            elif not self._terminal:
                self._poller.unregister(descriptor)
        statuses, self._has_children = processes.reap_children()
        self._status = statuses.pop(self._pid, self._status)
        for pid, status in statuses.items():
            if os.WIFSIGNALED(status) and (cause := self._monitor.exit_cause(pid, status)):
                self._on_child_death(cause)
        if time.monotonic() - self._heartbeat_at > _HEARTBEAT_INTERVAL:
            self._heartbeat_at = time.monotonic()
            self._send(SupervisorHeartbeat())
        return self._read_channel() or bool(chunk)

    def _read_connection(self) -> None:
        """Handle a debugged cell's input, or the agent's closing of the connection."""
        with contextlib.suppress(ConnectionError):
            if self._terminal and (data := self._connection.recv(_MAX_MESSAGE_BYTES)):
                self._terminal.on_agent_data(data)
                return
        self._interrupted = True
        self._poller.unregister(self._connection)

    def _read_channel(self) -> bool:
        """Handle the cell's new messages. Return whether there was anything to read."""
        data = os.read(self._channel, _MAX_MESSAGE_BYTES)
        if not data:
            return False
        *lines, self._partial_message = (self._partial_message[-_MAX_MESSAGE_BYTES:] + data).split(b"\n")
        for line in lines:
            try:
                message = channel.decode(line)
            except ValueError as error:
                # Any code in the cell can write to the file, and must not crash the supervisor or the runner.
                if not self._has_malformed_message:
                    self._notes.append(f"A malformed message on MATRIXRUN_CHANNEL was ignored: {error}.")
                self._has_malformed_message = True
            else:
                self._on_message(message)
        return True

    def _on_message(self, message: channel.CellMessage) -> None:
        self._watchdog.on_progress(time.monotonic())
        match message:
            case channel.Progress() | channel.WorkloadDone():
                pass
            case channel.PhaseStarted(name):
                if name != self._phase:
                    self._phase = name
                    self._send(message)
                    # A short cell uses the most memory at the end of its loading phase.
                    self._monitor.sample_memory_soon()
            case channel.LeakFound(kind, detail):
                self._add_leaks(kind, [detail])
            case channel.Note(text):
                if text not in self._notes:  # Each replica may send the same one.
                    self._notes.append(text)
            case channel.PytestReport():
                self._tests.add(message)
            case channel.Result():
                self._result = message
                self._watchdog.on_result(time.monotonic())
            case _:
                assert_never(message)

    def _check_for_faults(self) -> None:
        """Pass dead ranks and newly logged fatal errors to the watchdog."""
        now, analyser = time.monotonic(), self._log.analyser
        if now >= self._monitor.next_scan_at and self._status is None:
            self._scan_processes(now)
        if analyser.error_count > self._error_count:
            self._error_count, self._last_error_at = analyser.error_count, now
        if analyser.fatal_error_count > self._fatal_error_count:
            self._fatal_error_count = analyser.fatal_error_count
            # A single process that prints a traceback and keeps running has handled the error.
            if (
                analyser.worker_failed
                or len(self._monitor.pids) > 1
                or len(processes.descendants(os.getpid())) > 1
            ):
                self._on_fault(now)

    def _scan_processes(self, now: float) -> None:
        for cause in self._monitor.scan(now):
            self._on_child_death(cause)
        self._shm.observe(self._monitor.pids)
        if self._monitor.is_compiling:
            self._watchdog.on_compiling(now)
        # A cell that has reaped its failed child, and has no other, cannot be waiting for one.
        if len(self._monitor.pids) == 1 and not (self._child_death or self._log.analyser.worker_failed):
            self._watchdog.on_recovery()

    def _on_child_death(self, cause: Cause) -> None:
        # The first death of a fault is its cause. Later ones follow from it.
        if not (self._child_death and self._watchdog.has_fault):
            self._child_death, self._child_death_at = cause, time.monotonic()
            if self._part:
                self._part.on_child_death(cause)
        self._on_fault(time.monotonic())

    def _on_fault(self, now: float) -> None:
        # To stop an engine is to kill its processes, and no rank waits for another after the last answer.
        if self._phase != "shutdown":
            self._watchdog.on_error(now)

    def _classify(self, alarm: Alarm | None) -> tuple[Ending, Cause | None]:
        """Decide how the task ended. This comes before any kill, whose errors must not become the cause."""
        if self._status is not None:
            return self._classify_exit(self._status)
        if alarm is None:
            return "interrupted", None
        if alarm.limit == "done":
            return "passed", None
        logged_recently = self._fatal_error_count and self._last_error_at > time.monotonic() - _RECENT_ERROR
        self._save_stacks()
        if alarm.limit == "exit":
            self._notes.append(f"It {alarm.text}.")
            return exit_status.classify_exit(0, self._result, None, needs_result=True, logged_recently=False)
        if self._watchdog.has_fault and (fault := self._fault_cause()):
            self._notes.append(f"Ended by the watchdog after this fault: {alarm.text}.")
            return "failed", fault
        if alarm.limit == "failure":
            # The runner takes such an error for the cause only if no other part has a better one.
            return "interrupted", self._log.cause() if logged_recently else None
        if logged := self._log.cause():
            self._notes.append(f"Earlier, it logged {logged}")
        return "timeout", Cause(
            type="Timeout", message=f"{alarm.text}, in the {self._phase} phase", kind="hang"
        )

    def _fault_cause(self) -> Cause | None:
        """Return the logged error, unless it was survived and a rank died only later."""
        explains_death = self._fatal_error_count or self._last_error_at > self._child_death_at - _RECENT_ERROR
        logged = self._log.cause()
        return (logged or self._child_death) if explains_death else (self._child_death or logged)

    def _classify_exit(self, status: int) -> tuple[Ending, Cause | None]:
        self._drain_output()
        self._check_for_faults()
        self._wait_for_children(0 if self._interrupted else _SHUTDOWN_GRACE)
        result, needs_result = self._result, self._spec.needs_result
        # The signal may have reached the cell too, whose exit status then says nothing, even if it is 0.
        if self._interrupted and not result:
            return "interrupted", None
        # A model driver has sent its result by now, so this is an error of its engine's shutdown.
        if status and self._phase == "shutdown" and result and not result.cause:
            self._add_leaks(
                "shutdown", [f"{exit_status.status_cause(status, 'the process').message} at exit"]
            )
            status = 0
        passed = status == 0 and (result or not needs_result)
        logged = None if passed else self._log.cause()
        recent = self._watchdog.has_fault or self._last_error_at > time.monotonic() - _RECENT_ERROR
        return exit_status.classify_exit(
            status, result, logged, needs_result=needs_result, logged_recently=recent
        )

    def _save_stacks(self) -> None:
        self._send(SupervisorHeartbeat(_SLOW_STEP_TIMEOUT))
        text, note = dump_stacks(processes.live_descendants(), self._spec.py_spy)
        masker = Masker(self._spec.secrets)
        with contextlib.suppress(OSError), atomic_write(Path(f"{self._spec.path_prefix}.stacks.txt")) as file:
            file.write(masker.mask_text(text).encode())
        if note:
            self._notes.append(note)

    def _clean_up(self, report_leaks: bool) -> None:
        """Kill the remaining processes, and remove the shared memory and the scratch folder."""
        if self._has_children:
            remaining = processes.live_descendants()
            self._shm.observe([process.pid for process in remaining])
            if report_leaks:
                self._add_leaks("process", [f"pid {process.pid}: {process.command}" for process in remaining])
            processes.send_signal(remaining, signal.SIGTERM)
            self._wait_for_children(_SIGTERM_GRACE)
            survivors = processes.kill_descendants() if self._has_children else []
            self._add_leaks(
                "process", [f"pid {process.pid} outlived SIGKILL: {process.command}" for process in survivors]
            )
        self._drain_output()
        self._send(SupervisorHeartbeat(_SLOW_STEP_TIMEOUT))
        removed, doubtful = self._shm.clean_up()
        if report_leaks:
            self._add_leaks("shm", removed)
        if doubtful:
            names = ", ".join(doubtful[:_MAX_LEAKS])
            self._notes.append(f"Not removed, because it may belong to another program: {names}.")
        remove_tree(self._spec.scratch)

    def _task_result(self, ending: Ending, cause: Cause | None) -> TaskResult:
        result = self._result or channel.Result()
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        metrics = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 3)}
        if self._monitor.peak_memory:
            metrics["peak_memory"] = self._monitor.peak_memory
        return TaskResult(
            id=self._spec.task_id,
            start=self._start,
            end=time.time(),
            ending=ending,
            cause=cause,
            phase=self._phase,
            warm=self._warm,
            leaks=tuple(self._leaks),
            notes=(result.skipped,) if ending == "skipped" and result.skipped else tuple(self._notes),
            metrics={**metrics, **result.metrics},
            versions=result.versions,
            import_path=result.import_path,
            tests=self._tests.results(),
        )

    def _add_leaks(self, kind: str, details: list[str]) -> None:
        if len(details) > _MAX_LEAKS:
            details = [*details[:_MAX_LEAKS], f"and {len(details) - _MAX_LEAKS} more"]
        self._leaks += [Leak(kind=kind, detail=detail) for detail in details]

    def _wait_for_children(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._has_children and (remaining := deadline - time.monotonic()) > 0:
            self._poll(min(remaining, _POLL_INTERVAL))

    def _drain_output(self) -> None:
        # The loop is bounded, because a remaining process may print for ever.
        for _ in range(4):
            if not self._poll(0):
                return

    def _send(self, message: SupervisorMessage) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(json_lines.encode(message))
