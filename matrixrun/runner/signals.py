"""Turns the signals that end a run into a request to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from matrixrun.core.events import Stop

# The other signals that end a process by default. SIGSEGV and its like are left out, because the faulting
# instruction would run again after a handler.
_OTHER_NAMES = "QUIT ABRT USR1 USR2 ALRM VTALRM PROF XCPU XFSZ PWR IO STKFLT SYS TRAP"
_OTHER_SIGNALS = (
    *(signal.Signals[f"SIG{name}"] for name in _OTHER_NAMES.split()),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)


@contextlib.contextmanager
def caught_signals() -> Iterator[list[Stop]]:
    """Catch the signals that would end the process, and yield a list to which each one is appended."""
    received: list[Stop] = []

    def record(number: int, frame: object) -> None:
        received.append("interrupted" if number == signal.SIGINT else "terminated")

    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    # Under nohup the run is meant to outlive its terminal.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    # A program that calls the API keeps its own handlers of these, such as a timer's.
    numbers += (number for number in _OTHER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
