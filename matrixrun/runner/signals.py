"""Turns the signals that end a run into a request to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from matrixrun.core.events import Stop

_STOPS: dict[int, Stop] = {
    signal.SIGINT: "interrupted",
    signal.SIGTERM: "terminated",
    signal.SIGHUP: "terminated",
}


@contextlib.contextmanager
def caught_signals() -> Iterator[list[Stop]]:
    """Yields a list that grows by one with each signal."""
    heard: list[Stop] = []
    # Under nohup the run is meant to outlive its terminal.
    numbers = [n for n in _STOPS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {n: signal.signal(n, lambda number, _: heard.append(_STOPS[number])) for n in numbers}
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
