"""Derives a task's ending and cause from its exit status, its result and its log."""

import os
import signal

from matrixrun.cell.channel import Result
from matrixrun.core.attempt import Ending
from matrixrun.core.cause import Cause

# A shell whose child is killed by a signal exits with this plus the signal's number.
_SHELL_SIGNAL_BASE = 128


def classify_exit(
    status: int, result: Result | None, logged: Cause | None, *, needs_result: bool, logged_recently: bool
) -> tuple[Ending, Cause | None]:
    """Return the ending and cause of a process that has exited with this wait status.

    A logged error explains a crash only if it is recent, since the cell may have handled an older one.
    """
    if result and result.cause:
        return "failed", result.cause
    if status == 0 and (result or not needs_result):
        return ("skipped" if result and result.skipped else "passed"), None
    if status == 0:
        message = "the process exited with status 0 before the cell had finished"
        return "failed", logged or Cause(type="NoResult", message=message, kind="bug")
    from_status = status_cause(status, "the process")
    if logged and (logged_recently or from_status.kind != "crash"):
        return "failed", logged
    return "failed", from_status


def status_cause(status: int, subject: str) -> Cause:
    """Describe a wait status as a cause, whose message starts with `subject`."""
    code = os.waitstatus_to_exitcode(status)
    number = -code if code < 0 else code - _SHELL_SIGNAL_BASE
    if not 0 < number < signal.SIGRTMIN:
        return Cause(type="ExitStatus", message=f"{subject} exited with status {code}", kind="bug")
    name = signal.Signals(number).name
    ending = f"was killed by {name}" if code < 0 else f"exited with status {code}, which stands for {name}"
    return Cause(type=name, message=f"{subject} {ending}", kind="crash")
