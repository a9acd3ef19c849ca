"""A pdb with which several processes of one cell take turns at the terminal."""

import fcntl
import functools
import multiprocessing
import os
import pdb
import sys
from pathlib import Path
from typing import Any, TextIO


class SharedPdb(pdb.Pdb):
    def __init__(self) -> None:
        if multiprocessing.parent_process() is None and sys.stdout is sys.__stdout__:
            super().__init__()
            return
        # multiprocessing gives a child /dev/null as `sys.stdin`, and vLLM puts a prefix on its `sys.stdout`.
        stdin, stdout = _standard_streams()
        super().__init__(stdin=stdin, stdout=stdout)
        if multiprocessing.parent_process():
            self.prompt = f"(Pdb {multiprocessing.current_process().name}) "

    def interaction(self, *arguments: Any) -> None:
        with Path(os.environ.get("MATRIXRUN_CELL", __file__)).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            super().interaction(*arguments)

    def precmd(self, line: str) -> str:
        # Nothing echoes a piped command. Output would follow on the prompt's line, and hide a cause there.
        if not os.isatty(0) and line != "EOF":
            self.message(line)
        return super().precmd(line)


@functools.cache
def _standard_streams() -> tuple[TextIO, TextIO]:
    return os.fdopen(0, closefd=False), os.fdopen(1, "w", buffering=1, closefd=False)
