"""Looks at an attempt's process tree now and then: its size, its memory, and who has died in it."""

import os
import signal

from matrixrun.cell import processes
from matrixrun.core.cause import Cause
from matrixrun.node import exit_status

_EVERY = 0.5
_MEMORY_EVERY = 3.0
# These are how a parent ends a helper that it no longer needs.
_DISMISSALS = (signal.SIGTERM, signal.SIGPIPE, signal.SIGINT)


class ProcessMonitor:
    """`pids` are those of the last count. `due` is when to count again."""

    def __init__(self, root: int, first: float) -> None:
        self.pids, self.peak_memory = [root], 0
        self.due = self._memory_due = first
        self._zombies: set[int] = set()
        self._reported_dead: set[int] = set()
        self._names: dict[int, str] = {}

    def count(self, now: float) -> list[Cause]:
        """Returns the deaths that a parent has failed to notice since the last count."""
        tree = processes.descendants(os.getpid())
        self.pids, self.due = [each.pid for each in tree], now + _EVERY
        zombies = {each.pid: each.status for each in tree if each.dead and each.status}
        deaths = [
            self.exit_cause(pid, zombies[pid])
            for pid in (zombies.keys() & self._zombies) - self._reported_dead
            # One that was never seen alive and exited by itself is a probe, and no rank.
            if pid in self._names or os.WIFSIGNALED(zombies[pid])
        ]
        self._zombies = set(zombies)
        self._names.update({each.pid: each.command for each in tree if not each.dead})
        if now >= self._memory_due:
            self._memory_due = now + _MEMORY_EVERY
            self.peak_memory = max(self.peak_memory, processes.memory_usage(tree))
        return [death for death in deaths if death]

    def sample_memory_soon(self) -> None:
        self._memory_due = 0.0

    def exit_cause(self, pid: int, status: int) -> Cause | None:
        name = self._names.pop(pid, None)
        self._reported_dead.add(pid)
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) in _DISMISSALS:
            return None
        return exit_status.of_status(status, f"process {pid}" + (f" ({name})" if name else ""))
