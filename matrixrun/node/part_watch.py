"""The supervisor's side of an attempt of several parts."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from matrixrun.core.cause import Cause
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.node.part_messages import CauseClass, EndReason, PartSilence
from matrixrun.node.watchdog import Watchdog

_MAX_WRITES = 4096  # How many of the latest writes to the log keep their time.
_SHUTDOWN_DELAY = 0.25


class PartWatch:
    """Reads the order to end the part, and collects what the runner needs to find the first fault."""

    def __init__(
        self, task_id: int, end_file: str, patterns: ErrorPatterns, send: Callable[[PartSilence], None]
    ) -> None:
        self._task_id, self._end_file, self._patterns, self._send = task_id, Path(end_file), patterns, send
        self._is_silent = False
        self._line = 1
        self._writes: deque[tuple[int, float]] = deque(maxlen=_MAX_WRITES)  # The last line, and the time.
        self._child_death: tuple[Cause, float] | None = None
        self._shutdown_at: float | None = None

    def update(self, watchdog: Watchdog, phase: str, now: float) -> None:
        """Tell the watchdog whether to end the part, and the runner whether the part is silent."""
        try:
            reason = cast(EndReason, self._end_file.read_text())
        except FileNotFoundError:
            reason = None
        if phase == "shutdown":
            self._shutdown_at = self._shutdown_at or time.time()
            # Its work is done, and to stop its engine may well be what made another part fail.
            reason = None if reason == "failure" else reason
        watchdog.set_end_reason(reason, now)
        if watchdog.is_silent(now) != self._is_silent:
            self._is_silent = not self._is_silent
            self._send(PartSilence(self._task_id, self._is_silent))

    def on_output(self, chunk: bytes) -> None:
        self._line += chunk.count(b"\n")
        self._writes.append((self._line - chunk.endswith(b"\n"), time.time()))

    def on_child_death(self, cause: Cause) -> None:
        self._child_death = cause, time.time()

    def describe(self, cause: Cause | None, stopped_at: float) -> dict[str, Any]:
        """Return the fields of `TaskResult` by which the runner orders the faults of all parts."""
        if cause is None:
            # The phase is seen up to one poll late, and a follower may have noticed the shutdown by then.
            return {"decided_at": self._shutdown_at - _SHUTDOWN_DELAY if self._shutdown_at else stopped_at}
        return {"decided_at": self._occurred_at(cause) or stopped_at, "cause_class": self._classify(cause)}

    def _occurred_at(self, cause: Cause) -> float | None:
        """Return when the fault was logged or seen. The part may have taken much longer to end."""
        if self._child_death and self._child_death[0] is cause:
            return self._child_death[1]
        return next((at for line, at in self._writes if cause.line and line >= cause.line), None)

    def _classify(self, cause: Cause) -> CauseClass:
        if self._patterns.is_symptom(str(cause)):
            return "symptom"
        return "wrapper" if cause.line and self._patterns.matches_only_wrappers(str(cause)) else "root"
