"""Removes work folders, and ends the processes entrusted to it, once its starter is gone."""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from matrixrun.cell import processes
from matrixrun.node.folders import remove_tree


class Janitor:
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
    processes.daemonize()
    registered = [processes.Process(*fields) for line in sys.stdin.buffer for fields in json.loads(line)]
    processes.kill(registered, timeout=5)
    for folder in folders:
        _remove(folder)


def _remove(work: str) -> None:
    # Each guard holds a shared lock on its node's folder until its tree is gone.
    for folder in (Path(work), *Path(work).glob("n*")):
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    remove_tree(os.path.realpath(work))
    with contextlib.suppress(OSError):
        Path(work).unlink()
