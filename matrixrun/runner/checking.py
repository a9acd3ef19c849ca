"""Checks the answers of attempts in threads, so that a large workload does not delay other cells."""

import threading
from concurrent.futures import Future, wait
from pathlib import Path

from matrixrun.core.attempt import Attempt
from matrixrun.node.messages import TaskResult
from matrixrun.runner.attempts import RunningAttempt, build_attempt

# Most checks end within this time, so their cells need not wait for the dispatcher's next step.
_WAIT_SECONDS = 0.25


class PendingChecks:
    """The attempts that have passed on their node, and whose answers are still being read."""

    def __init__(self, folder: Path, cwd: Path) -> None:
        self._folder, self._cwd = folder, cwd
        self._pending: dict[Future[Attempt], tuple[RunningAttempt, TaskResult]] = {}

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, running: RunningAttempt, result: TaskResult) -> None:
        future: Future[Attempt] = Future()

        def check() -> None:
            try:
                future.set_result(build_attempt(running, result, self._folder, self._cwd))
            except Exception as error:
                future.set_exception(error)

        self._pending[future] = running, result
        # An executor's threads would be joined at exit, which would hold up a run that is abandoned.
        threading.Thread(target=check, name="checks", daemon=True).start()
        wait([future], _WAIT_SECONDS)

    def take_checked(self) -> list[tuple[RunningAttempt, Attempt]]:
        """Return the attempts whose checks have ended. Raise what a check raised."""
        ended = [future for future in self._pending if future.done()]
        return [(self._pending.pop(future)[0], future.result()) for future in ended]

    def take_unchecked(self) -> list[tuple[RunningAttempt, TaskResult]]:
        """Give up the checks that are running, and return their attempts."""
        given_up, self._pending = list(self._pending.values()), {}
        return given_up
