"""How a task ended and why, from what its supervisor saw."""

import os
import signal

from matrixrun.cell.channel import Result
from matrixrun.core.attempt import Ending
from matrixrun.core.cause import Cause
from matrixrun.node.watchdog import Alarm

_SHELL_SIGNAL_BASE = 128


def after_exit(
    status: int, result: Result | None, logged: Cause | None, reports: bool, troubled: bool
) -> tuple[Ending, Cause | None]:
    """`troubled` says that nothing advanced after the logged cause, which may else be long survived."""
    if result and result.cause:
        return "failed", result.cause
    if status == 0 and (result or not reports):
        return "skipped" if result and result.skipped else "passed", None
    if status == 0:
        message = "the process exited with status 0 before the cell had finished"
        return "failed", logged or Cause(type="NoResult", message=message, kind="bug")
    own = of_status(status, "the process")
    return "failed", logged if logged and (troubled or own.kind != "crash") else own


def after_alarm(alarm: Alarm, phase: str, fault: Cause | None) -> tuple[Ending, Cause]:
    """`fault` is a dead rank or a fatal error after which nothing advanced."""
    if fault:
        return "failed", fault
    return "timeout", Cause(type="Timeout", message=f"{alarm.text}, in the {phase} phase", kind="hang")


def of_status(status: int, who: str) -> Cause:
    code = os.waitstatus_to_exitcode(status)
    # A shell passes on its child's signal as 128 plus the number.
    number = -code if code < 0 else code - _SHELL_SIGNAL_BASE
    if not 0 < number < signal.SIGRTMIN:
        return Cause(type="ExitStatus", message=f"{who} exited with status {code}", kind="bug")
    name = signal.Signals(number).name
    how = f"was killed by {name}" if code < 0 else f"exited with status {code}, which stands for {name}"
    return Cause(type=name, message=f"{who} {how}", kind="crash")
