"""Decides whether an attempt that did not pass was ended by the stop of the run, or by a fault.

SLURM and systemd send SIGTERM to every process, so a cell or its node may die before the runner sees its own
signal. Such an attempt must not count, or `resume` would skip its cell.
"""

import dataclasses

from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.events import Stop
from matrixrun.runner.retries import NODE_LOST, SUPERVISOR_LOST

# How long the runner waits for its own signal, after an attempt that seems to have been ended by one.
_SIGNAL_WAIT_SECONDS = 1.0


class EndedAttempts:
    """Holds attempts until the dispatcher has had the chance to learn of a signal."""

    def __init__(self) -> None:
        self._held: list[tuple[float, Cell, Attempt]] = []

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, cell: Cell, attempt: Attempt, now: float) -> None:
        self._held.append((now + (_SIGNAL_WAIT_SECONDS if _seems_signalled(attempt) else 0), cell, attempt))

    def take(self, now: float, stop: Stop | None) -> list[tuple[Cell, Attempt]]:
        """Return the attempts that can be recorded. `stop` is why running attempts are being stopped."""
        ready = [(cell, _settle(attempt, stop)) for due, cell, attempt in self._held if stop or due <= now]
        self._held = [entry for entry in self._held if not stop and entry[0] > now]
        return ready


def _seems_signalled(attempt: Attempt) -> bool:
    cause = attempt.cause
    return attempt.ending == "interrupted" or (
        cause is not None and cause.type in (NODE_LOST, SUPERVISOR_LOST, "SIGTERM")
    )


def _settle(attempt: Attempt, stop: Stop | None) -> Attempt:
    if stop is None and attempt.ending == "interrupted":
        # An interruption spends no retry, so a cell that signals its supervisor would run without end.
        message = "its supervisor got a signal or lost the runner, while the run went on"
        deciding = (str(part) for part in attempt.parts if part.log == attempt.log)
        part = next(deciding, None) if len(attempt.parts) > 1 else None
        cause = Cause(type=SUPERVISOR_LOST, message=message, kind="crash", part=part)
        return dataclasses.replace(attempt, ending="error", cause=cause)
    # A program that handles SIGTERM can fail in any way.
    may_have_handled_signal = stop == "terminated" and attempt.ending in ("failed", "error")
    if stop and (may_have_handled_signal or _seems_signalled(attempt)):
        return dataclasses.replace(attempt, ending="interrupted", cause=None)
    return attempt
