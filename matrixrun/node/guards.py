"""Records the guards of fork servers, so that other processes can wait for them, and kill a stuck one."""

import contextlib
import os
import signal
from collections.abc import Iterable
from pathlib import Path

from matrixrun.cell import processes

# A guard waits 5 s for its supervisors, and then up to 30 s for what it has killed.
_EXIT_TIMEOUT = 40.0


def register(folder: Path) -> None:
    """Record this process as a guard. The file is empty, so that it also fits on a full disk."""
    if process := processes.get_process(os.getpid()):
        with contextlib.suppress(OSError):
            (folder / f"guard-{process.pid}-{process.start_time}").touch()


def resume(folder: Path) -> None:
    """Continue the folder's guards that have been stopped."""
    processes.send_signal([guard for guard in _running([folder]) if guard.stopped], signal.SIGCONT)


def wait_or_kill(folders: Iterable[Path]) -> None:
    """Wait for guards that have been told to exit. Kill the tree of any that is stopped or stuck."""
    folders = list(folders)
    processes.wait_until(lambda: all(guard.stopped for guard in _running(folders)), _EXIT_TIMEOUT)
    for guard in _running(folders):
        processes.kill_tree(guard)


def _running(folders: Iterable[Path]) -> list[processes.Process]:
    running = []
    for path in (path for folder in folders for path in folder.glob("guard-*-*")):
        _, pid, start_time = path.name.split("-")
        process = processes.get_process(int(pid))
        if process and process.start_time == int(start_time) and not process.dead:
            running.append(process)
    return running
