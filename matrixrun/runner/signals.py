"""Turns the signals that end a run into a request to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from matrixrun.core.events import Stop

_STOP_BY_SIGNAL: dict[int, Stop] = {
    signal.SIGINT: "interrupted",
    signal.SIGTERM: "terminated",
    signal.SIGHUP: "terminated",
}


@contextlib.contextmanager
def caught_signals() -> Iterator[list[Stop]]:
    """Catch the stop signals, and yield a list to which each one is appended."""
    received: list[Stop] = []
    # Under nohup the run is meant to outlive its terminal.
    numbers = [
        number
        for number in _STOP_BY_SIGNAL
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    ]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {
        number: signal.signal(number, lambda caught, _: received.append(_STOP_BY_SIGNAL[caught]))
        for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
