"""A process that cleans up after its parent, even if that parent is killed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from matrixrun.cell import processes
from matrixrun.node import guards
from matrixrun.node.folders import remove_tree


class Janitor:
    """Starts the janitor. When closed or orphaned, it kills registered processes and removes the folders."""

    def __init__(self, *folders: str) -> None:
        code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main(sys.argv[2:])"
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", code, str(Path(__file__).parents[2]), *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def register(self, tree: Iterable[processes.Process]) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(list(tree)).encode() + b"\n")
        self._process.stdin.flush()

    def close(self) -> None:
        self._process.communicate()


def main(folders: list[str]) -> None:
    # SLURM and systemd send SIGTERM to every process, and the janitor must outlive the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    processes.daemonize()
    # Reading ends when the parent closes the pipe or dies.
    registered = [processes.Process(*fields) for line in sys.stdin.buffer for fields in json.loads(line)]
    processes.kill(registered, timeout=5)
    for folder in folders:
        _remove_work_folder(folder)


def _remove_work_folder(work: str) -> None:
    guards.wait_or_kill([*Path(work).glob("s*"), *Path(work).glob("n*/s*")])
    remove_tree(os.path.realpath(work))
    with contextlib.suppress(OSError):
        Path(work).unlink()
