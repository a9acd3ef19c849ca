"""Stops the processes that run engines, and reports the errors that an engine raises meanwhile."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from multiprocessing.process import BaseProcess

from matrixrun.cell import channel
from matrixrun.cell.driver import Skip
from matrixrun.cell.processes import wait_until

_MAX_DETAIL_LENGTH = 500


class Shutdown(AbstractContextManager["Shutdown"]):
    """A context manager that turns an error raised after `begin` into a leak of kind "shutdown".

    The answers are complete by then, so the error fails the cell only under `leaks=fail`. An error raised
    before `begin` propagates.
    """

    def __init__(self) -> None:
        self._begun = False

    def begin(self) -> None:
        """Mark the start of the shutdown. Call this once the last answer is stored."""
        self._begun = True

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not self._begun or not isinstance(error, Exception | SystemExit) or isinstance(error, Skip):
            return False
        traceback.print_exception(error)
        sys.stderr.flush()
        report(f"stopping the engine raised {type(error).__name__}: {' '.join(str(error).split())}")
        return True


def report(detail: str) -> None:
    """Record a problem with the engine's shutdown on the attempt."""
    channel.send(channel.LeakFound("shutdown", detail[:_MAX_DETAIL_LENGTH]))


def unwind_on_sigterm() -> None:
    """Let SIGTERM unwind this process's stack, so that its engine removes its processes and shared memory."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def stop(processes: Sequence[BaseProcess], seconds: float) -> bool:
    """Send SIGTERM, and kill the processes that outlast the time. Return whether all exited within it."""
    for process in processes:
        process.terminate()
    stopped = wait_until(lambda: not any(process.is_alive() for process in processes), seconds)
    for process in processes:
        process.kill()
        process.join()
    return stopped
