"""The runner's own time limits on tasks, for a node that responds but never sends a task's result."""

import heapq
from collections.abc import Iterable

from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig
from matrixrun.node.messages import TaskRequest, TaskResult

# `timeout.total` leaves out the wait for the fork server's imports, the cleanup, and sending the files.
_ATTEMPT_ALLOWANCE = 1800.0
# A node runs two downloads at a time, and gives each of them 4 hours.
_PREFETCH_TIMEOUT = 24 * 3600.0
_STOP_TIMEOUT = 60.0
# A longer gap between two checks means that the runner was suspended, and has yet to read its messages.
_MAX_CHECK_INTERVAL = 5.0


class Deadlines:
    """Gives a result of the runner's own to each task whose node has sent none in time."""

    def __init__(self, now: float) -> None:
        self._checked_at, self._elapsed = now, 0.0
        self._starts: dict[int, float] = {}  # Of the tasks that have no result yet, by id.
        self._due: list[tuple[float, int, float]] = []  # A heap of (deadline, task id, limit).
        self._stopping = False

    def add(self, requests: Iterable[TaskRequest], now: float) -> None:
        for request in requests:
            self._starts[request.id] = now
            if request.task != "attempt":
                self._set_limit(request.id, _PREFETCH_TIMEOUT)
            elif total := CellConfig(request.config).timeout.total:
                self._set_limit(request.id, total + _ATTEMPT_ALLOWANCE)

    def remove(self, task_id: int) -> None:
        self._starts.pop(task_id, None)

    def on_stop(self) -> None:
        """Limit the wait for the tasks that have been told to stop."""
        self._stopping = True
        for task_id in self._starts:
            self._set_limit(task_id, _STOP_TIMEOUT)

    def overdue(self, now: float) -> list[TaskResult]:
        self._elapsed += min(max(now - self._checked_at, 0), _MAX_CHECK_INTERVAL)
        self._checked_at = now
        results = []
        while self._due and self._due[0][0] < self._elapsed:
            _, task_id, limit = heapq.heappop(self._due)
            if (start := self._starts.pop(task_id, None)) is None:
                continue
            if self._stopping:
                results.append(TaskResult(id=task_id, start=start, end=now, ending="interrupted"))
            else:
                message = f"its node sent no result within {limit:g} s"
                cause = Cause(type="ResultTimeout", message=message, kind="hang")
                results.append(TaskResult(id=task_id, start=start, end=now, ending="error", cause=cause))
        return results

    def _set_limit(self, task_id: int, seconds: float) -> None:
        heapq.heappush(self._due, (self._elapsed + seconds, task_id, seconds))
