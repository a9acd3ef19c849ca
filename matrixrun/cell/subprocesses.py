"""Waits for a child process of a cell, and describes how it ended."""

import signal
import time
from multiprocessing.process import BaseProcess

_POLL_SECONDS = 0.01


def ends_within(process: BaseProcess, seconds: float) -> bool:
    # Polled, since the engine's processes inherit what `join` waits on, and may outlive this one.
    deadline = time.monotonic() + seconds
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return not process.is_alive()


def describe_exit(status: int) -> str:
    """Such as "was killed by SIGKILL", from the `exitcode` of a process."""
    names = {-each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(status, -status)}" if status < 0 else f"exited with status {status}"
