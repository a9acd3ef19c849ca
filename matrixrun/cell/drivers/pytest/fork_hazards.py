"""Finds what collection has done that the forks of its process would lose, or would have to share."""

import os
import socket
import sys
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pytest

from matrixrun.cell import processes
from matrixrun.cell.drivers.pytest.import_state import access_mode, open_files
from matrixrun.cell.drivers.pytest.temp_paths import TempPaths
from matrixrun.cell.fork_point import CannotFork

_ATTEMPT_VARIABLES = {"MATRIXRUN_ATTEMPT", "MATRIXRUN_CELL", "MATRIXRUN_OUT", "MATRIXRUN_PORT", "MASTER_PORT"}
_SESSION_END_HOOKS = ("pytest_sessionfinish", "pytest_unconfigure")
# tqdm's thread only redraws progress bars that have fallen behind.
_HARMLESS_THREADS = ("TMonitor",)


class ForkHazards:
    """Watches the process from its creation, before pytest starts, until `check`."""

    def __init__(self, fixed_variables: Collection[str], temp_paths: TempPaths) -> None:
        self._variables_read: set[str] = set()
        self._temp_paths = temp_paths
        self._files_before = set(open_files())
        self._folder = Path.cwd()
        self._entries_before = set(self._folder.iterdir())
        self._environ_type = type(os.environ)
        watched, get_variable = _ATTEMPT_VARIABLES.difference(fixed_variables), self._environ_type.__getitem__

        def note_and_get(environ: Any, name: str) -> str:
            if name in watched:
                self._variables_read.add(name)
            return get_variable(environ, name)

        os.environ.__class__ = type("_Environ", (self._environ_type,), {"__getitem__": note_and_get})

    def check(self, session: pytest.Session) -> None:
        """Stop watching, and raise `CannotFork` for the first hazard."""
        os.environ.__class__ = self._environ_type
        self._temp_paths.stop_watching()
        if hazard := next(self._find(session), None):
            raise CannotFork(f"collecting the tests {hazard}")

    def _find(self, session: pytest.Session) -> Iterator[str]:
        if "flashinfer" in sys.modules:
            yield "imported FlashInfer, which fixes the path of its compile cache"
        for name in sorted(self._variables_read):
            yield f"read {name}, which differs between attempts"
        threads, descriptors = _rerun_server(session.config)
        for thread in set(threading.enumerate()) - {threading.main_thread(), *threads}:
            if type(thread).__name__ not in _HARMLESS_THREADS:
                yield f"started the thread {thread.name!r}, which a fork would not have"
        for process in processes.live_descendants():
            if "multiprocessing.resource_tracker" not in process.command:
                yield f"started a process, which all attempts would share: {process.command}"
        descriptors |= self._files_before
        for descriptor, target in open_files().items():
            if descriptor not in descriptors and (what := _describe_if_shared(descriptor, target)):
                yield f"left {what} open, which all attempts would share"
        for file in self._temp_paths.sharing_files(session):
            yield f"used the temp folder in {file.name}, and all attempts would share its files"
        hooks = (getattr(session.config.hook, name).get_hookimpls() for name in _SESSION_END_HOOKS)
        if any(hook.plugin_name.endswith("conftest.py") for group in hooks for hook in group):
            for path in sorted(set(self._folder.iterdir()) - self._entries_before):
                if not path.name.startswith((".", "__pycache__")) and not self._is_from_matrixrun(path):
                    yield f"created {path.name}, which a conftest.py may remove when the first attempt ends"

    @staticmethod
    def _is_from_matrixrun(path: Path) -> bool:
        """Whether the path is the folder of a run, or of all runs. The runner makes it at the same time."""
        return any(path.glob("events.jsonl")) or any(path.glob("*/events.jsonl"))


def _rerun_server(config: pytest.Config) -> tuple[set[threading.Thread], set[int]]:
    """Return the thread and the socket that pytest-rerunfailures starts for xdist's workers.

    It does so wherever xdist is installed, but a cell has no workers that would use them.
    """
    server: Any = getattr(config, "failures_db", None)
    if not hasattr(server, "run_server"):
        return set(), set()
    threads = {each for each in threading.enumerate() if getattr(each, "_target", None) == server.run_server}
    return threads, {server.sock.fileno()}


def _describe_if_shared(descriptor: int, target: str) -> str | None:
    if target == "anon_inode:[eventpoll]":
        return "an event loop"
    if target.startswith("socket:"):
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            return "a socket" if copy.family in (socket.AF_INET, socket.AF_INET6) else None
    # pytest's own writers, and logs, only append.
    is_file = Path(f"/proc/self/fd/{descriptor}").is_file()
    return f"the file {Path(target).name}" if is_file and access_mode(descriptor) == os.O_RDWR else None
