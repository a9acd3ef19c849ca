"""A pdb with which several processes of one cell take turns at the terminal."""

import contextlib
import fcntl
import functools
import multiprocessing
import os
import pdb
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from matrixrun.cell.processes import set_foreground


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
            with _in_foreground():
                super().interaction(*arguments)

    def precmd(self, line: str) -> str:
        # Nothing echoes a piped command. Output would follow on the prompt's line, and hide a cause there.
        if not os.isatty(0) and line != "EOF":
            self.message(line)
        return super().precmd(line)


@contextlib.contextmanager
def _in_foreground() -> Iterator[None]:
    """Take the terminal. A process in a group of its own, as in vLLM's tests, is stopped when it reads."""
    previous = set_foreground(os.getpgrp())
    try:
        yield
    finally:
        if previous:
            set_foreground(previous)


@functools.cache
def _standard_streams() -> tuple[TextIO, TextIO]:
    # A terminal can be written through descriptor 0, which pytest's `capfd` does not redirect.
    output = 0 if os.isatty(0) else 1
    return os.fdopen(0, closefd=False), os.fdopen(output, "w", buffering=1, closefd=False)
