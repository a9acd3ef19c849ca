"""Owns one task's process tree, its clock and its scratch space, from outside the cell."""

import contextlib
import fcntl
import json
import os
import resource
import select
import signal
import socket
import time
from pathlib import Path
from typing import Any

from matrixrun.cell import channel, processes
from matrixrun.core.attempt import Ending
from matrixrun.core.cause import Cause
from matrixrun.core.masking import Masker
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.node import exit_status
from matrixrun.node.cell_process import become_cell
from matrixrun.node.folders import remove_tree
from matrixrun.node.log import Log
from matrixrun.node.masking import mask_files
from matrixrun.node.process_monitor import ProcessMonitor
from matrixrun.node.process_spec import ProcessSpec, line_of
from matrixrun.node.shared_memory import SharedMemory
from matrixrun.node.stacks import dump_stacks
from matrixrun.node.watchdog import Alarm, Watchdog

_TICK = 0.2
_SHUTDOWN_GRACE = 2.0
_TERM_GRACE = 2.0
_PIPE_SIZE = 1 << 18
_F_SETPIPE_SZ = 1031  # A Python built against an old C library, as conda's are, lacks the name.
_MAX_LEAKS = 20


class Supervisor:
    """Ends the task early when the node closes `connection`, which it also does by dying."""

    def __init__(
        self, connection: socket.socket, task: ProcessSpec, patterns: ErrorPatterns, warm: bool
    ) -> None:
        self._connection, self._task, self._warm = connection, task, warm
        os.setsid()
        processes.become_subreaper()
        self._signals = processes.SignalPipe(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self._shm = SharedMemory()
        Path(task.scratch).mkdir()
        Path(task.temp).mkdir()
        Path(task.cell_file).write_text(json.dumps(task.config))
        self._channel = os.open(task.channel, os.O_RDONLY | os.O_CREAT, 0o600)
        self._log = Log(f"{task.path_prefix}.log", task.log_cap, task.secrets, patterns)
        self._start = time.time()
        self._watchdog = Watchdog(task.timeout, time.monotonic())
        self._output, self._pid = self._fork()
        self._poll = select.poll()
        for descriptor in (self._output, self._signals.reader, connection.fileno()):
            self._poll.register(descriptor, select.POLLIN)
        self._phase, self._unread = task.phase, b""
        self._result: channel.Result | None = None
        self._status: int | None = None
        self._has_children, self._stopped = True, False
        self._census = ProcessMonitor(self._pid, time.monotonic() + _TICK)
        self._fatal_lines, self._fatal_at = 0, 0.0
        self._death: Cause | None = None
        self._leaks: list[dict[str, Any]] = []
        self._notes: list[str] = []

    def run(self) -> None:
        alarm = None
        while (
            self._status is None
            and not self._stopped
            and not (alarm := self._watchdog.alarm(time.monotonic()))
        ):
            self._listen(_TICK)
            self._watch()
        ending, cause = self._conclude(alarm)
        self._clear_away(blame=not self._stopped and (alarm is None or alarm.limit == "exit"))
        cause = self._log.close(cause)
        self._notes += mask_files(self._task.path_prefix, self._task.secrets)
        if self._log.write_error:
            self._notes.append(f"The log is incomplete: {self._log.write_error}.")
        result = self._result or channel.Result()
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        metrics = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 3)}
        if self._census.peak_memory:
            metrics["peak_memory"] = self._census.peak_memory
        ended = {
            "start": self._start,
            "ending": ending,
            "cause": cause and vars(cause),
            "phase": self._phase,
            "warm": self._warm,
            "leaks": self._leaks,
            "notes": [result.skipped] if ending == "skipped" else self._notes,
            "metrics": {**metrics, **result.metrics},
            "versions": result.versions,
            "import_path": result.import_path,
        }
        self._tell(ended=ended)

    def _fork(self) -> tuple[int, int]:
        reader, writer = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(reader, _F_SETPIPE_SZ, _PIPE_SIZE)
        if not (pid := os.fork()):
            # A cell that kept the connection open would hide the supervisor's death from the node.
            for descriptor in (self._connection.detach(), reader, self._channel):
                os.close(descriptor)
            self._signals.close()
            become_cell(self._task, writer, self._warm)
        os.close(writer)
        self._shm.observe([pid])
        return reader, pid

    def _listen(self, seconds: float) -> bool:
        """Take in what happens within this time. Returns whether that was output."""
        chunk = b""
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._signals.reader:
                self._stopped |= bool(self._signals.read() - {signal.SIGCHLD})
            elif descriptor != self._output:
                self._stopped = True
                self._poll.unregister(descriptor)
            elif chunk := os.read(descriptor, _PIPE_SIZE):
                self._log.write(chunk)
                self._watchdog.on_output(chunk, time.monotonic())
            else:
                self._poll.unregister(descriptor)
        ended, self._has_children = processes.reap_children()
        self._status = ended.pop(self._pid, self._status)
        for pid, status in ended.items():
            if os.WIFSIGNALED(status) and (death := self._census.exit_cause(pid, status)):
                self._hear_death(death)
        self._read_channel()
        return bool(chunk)

    def _read_channel(self) -> None:
        *lines, self._unread = (self._unread + os.read(self._channel, 1 << 22)).split(b"\n")
        for line in lines:
            try:
                message = channel.decode(line)
            except ValueError:
                continue
            self._watchdog.on_progress(time.monotonic())
            match message:
                case channel.PhaseStarted(name):
                    if name != self._phase:
                        self._phase = name
                        self._tell(phase=name)
                        self._census.sample_memory_soon()
                case channel.LeakFound(kind, detail):
                    self._leak(kind, [detail])
                case channel.Result():
                    self._result = message
                    self._watchdog.on_result(time.monotonic())

    def _watch(self) -> None:
        now, analyser = time.monotonic(), self._log.analyser
        if now >= self._census.due and self._status is None:
            self._take_census(now)
        if analyser.fatal_error_count > self._fatal_lines:
            self._fatal_lines, self._fatal_at = analyser.fatal_error_count, now
            # A lone process that prints a traceback and lives on has handled it. Nobody waits for it.
            if (
                analyser.worker_failed
                or len(self._census.pids) > 1
                or len(processes.descendants(os.getpid())) > 1
            ):
                self._watchdog.on_error(now)

    def _take_census(self, now: float) -> None:
        for death in self._census.count(now):
            self._hear_death(death)
        self._shm.observe(self._census.pids)
        # A cell that has collected its failed child, and has no other, waits for nobody.
        if len(self._census.pids) == 1 and not (self._death or self._log.analyser.worker_failed):
            self._watchdog.on_recovery()

    def _hear_death(self, death: Cause) -> None:
        if not (self._death and self._watchdog.troubled):
            self._death = death
        self._watchdog.on_error(time.monotonic())

    def _conclude(self, alarm: Alarm | None) -> tuple[Ending, Cause | None]:
        """Decided before anything is killed, so that no complaint about the kill becomes the cause."""
        if self._status is not None:
            self._drain()
            self._watch()
            self._wait_for_children(0 if self._stopped else _SHUTDOWN_GRACE)
            # A model driver has sent its result by now, so this is an error of its engine's shutdown.
            if self._status and self._phase == "shutdown" and self._result and not self._result.cause:
                self._leak(
                    "shutdown", [exit_status.of_status(self._status, "the process").message + " at exit"]
                )
                self._status = 0
            passed = self._status == 0 and (self._result or not self._task.reports)
            logged = None if passed else self._log.cause()
            recent = self._watchdog.troubled or self._fatal_at > time.monotonic() - 2 * _SHUTDOWN_GRACE
            return exit_status.after_exit(self._status, self._result, logged, self._task.reports, recent)
        if alarm is None:
            return "interrupted", None
        self._save_stacks()
        if alarm.limit == "exit":
            self._notes.append(f"It {alarm.text}.")
            return exit_status.after_exit(0, self._result, None, True, False)
        fault = (self._log.cause() or self._death) if self._watchdog.troubled else None
        if fault:
            self._notes.append(f"Ended by the watchdog after this fault: {alarm.text}.")
        elif logged := self._log.cause():
            self._notes.append(f"Earlier, it logged {logged}")
        return exit_status.after_alarm(alarm, self._phase, fault)

    def _save_stacks(self) -> None:
        text, note = dump_stacks(processes.live_descendants(), self._task.py_spy)
        masker = Masker(self._task.secrets)
        with contextlib.suppress(OSError):
            Path(f"{self._task.path_prefix}.stacks.txt").write_bytes(masker.mask_text(text).encode())
        self._notes += [note] if note else []

    def _clear_away(self, blame: bool) -> None:
        if self._has_children:
            left = processes.live_descendants()
            self._shm.observe([each.pid for each in left])
            if blame:
                self._leak("process", [f"pid {each.pid}: {each.command}" for each in left])
            processes.send_signal(left, signal.SIGTERM)
            self._wait_for_children(_TERM_GRACE)
            unkillable = processes.kill_descendants() if self._has_children else []
            self._leak("process", [f"pid {each.pid} outlived SIGKILL: {each.command}" for each in unkillable])
        self._drain()
        removed, doubtful = self._shm.clean()
        if blame:
            self._leak("shm", removed)
        if doubtful:
            names = ", ".join(doubtful[:_MAX_LEAKS])
            self._notes.append(f"Left alone, since it may belong to someone else: {names}.")
        remove_tree(self._task.scratch)

    def _leak(self, kind: str, details: list[str]) -> None:
        if len(details) > _MAX_LEAKS:
            details = [*details[:_MAX_LEAKS], f"and {len(details) - _MAX_LEAKS} more"]
        self._leaks += [{"kind": kind, "detail": detail} for detail in details]

    def _wait_for_children(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._has_children and (left := deadline - time.monotonic()) > 0:
            self._listen(min(left, _TICK))

    def _drain(self) -> None:
        # Bounded, because a process that is left may print without end.
        for _ in range(4):
            if not self._listen(0):
                return

    def _tell(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(line_of(message))
