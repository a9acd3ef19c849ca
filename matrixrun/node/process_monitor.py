"""Scans an attempt's process tree periodically, for its pids, its memory and its dead processes."""

import os
import re
import signal

from matrixrun.cell import processes
from matrixrun.core.cause import Cause
from matrixrun.node.exit_status import status_cause

_SCAN_INTERVAL = 0.5
_MEMORY_SAMPLE_INTERVAL = 3.0
# A parent ends a helper that it no longer needs with one of these, so they do not indicate a fault.
_NORMAL_SIGNALS = (signal.SIGTERM, signal.SIGPIPE, signal.SIGINT)
# Kernel builds can be silent for minutes. CPU use alone is no sign of progress, since a waiting rank spins.
_COMPILER = re.compile(
    rb"(nvcc|cicc|ptxas(-\w+)?|cudafe\+\+|fatbinary|nvlink|hipcc|cc1|cc1plus|lto1|clang(\+\+)?(-\d+)?|rustc"
    rb"|(.*-)?(as|ld)(\.\w+)?|lld)\n"
)


class ProcessMonitor:
    """Monitors the descendants of the current process."""

    def __init__(self, main_pid: int, first_scan_at: float) -> None:
        self.pids = [main_pid]  # As of the last scan.
        self.peak_memory = 0
        self.is_compiling = False  # Whether a compiler used the CPU between the last two scans.
        self._cpu_times: dict[int, int] = {}  # By pid.
        self.next_scan_at = self._next_memory_sample_at = first_scan_at
        self._zombies: set[int] = set()
        self._reported_dead: set[int] = set()
        self._commands: dict[int, str] = {}  # By pid. A dead process no longer has a command line.

    def scan(self, now: float) -> list[Cause]:
        """Return a cause for each failed process that its parent has left unreaped since the last scan."""
        tree = processes.descendants(os.getpid())
        self.pids, self.next_scan_at = [process.pid for process in tree], now + _SCAN_INTERVAL
        zombies = {process.pid: process.status for process in tree if process.dead and process.status}
        causes = [
            self.exit_cause(pid, zombies[pid])
            for pid in (zombies.keys() & self._zombies) - self._reported_dead
            # A process that was never seen alive, and exited by itself, is a short probe and not a rank.
            if pid in self._commands or os.WIFSIGNALED(zombies[pid])
        ]
        self._zombies = set(zombies)
        self._commands.update({process.pid: process.command for process in tree if not process.dead})
        self.is_compiling = any(
            _COMPILER.fullmatch(processes.read_proc_file(process.pid, "comm"))
            for process in tree
            if process.cpu_time > self._cpu_times.get(process.pid, 0)
        )
        self._cpu_times = {process.pid: process.cpu_time for process in tree}
        if now >= self._next_memory_sample_at:
            self._next_memory_sample_at = now + _MEMORY_SAMPLE_INTERVAL
            self.peak_memory = max(self.peak_memory, processes.memory_usage(tree))
        return [cause for cause in causes if cause]

    def sample_memory_soon(self) -> None:
        """Make the next scan measure the memory."""
        self._next_memory_sample_at = 0.0

    def exit_cause(self, pid: int, status: int) -> Cause | None:
        """Mark a dead process as reported, and return its cause, or None if its death was normal."""
        command = self._commands.pop(pid, None)
        self._reported_dead.add(pid)
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) in _NORMAL_SIGNALS:
            return None
        return status_cause(status, f"process {pid} ({command})" if command else f"process {pid}")
