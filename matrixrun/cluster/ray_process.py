"""The child process in which a run uses Ray.

When its GCS or raylet dies, Ray blocks the process that is connected to it, and then ends that process
without an exception. The runner must still write its reports, so it never connects to Ray itself.
"""

import contextlib
import json
import logging
import os
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, Pipe
from typing import Any

from matrixrun.cell import processes
from matrixrun.core.errors import RunError
from matrixrun.core.logs import PACKAGE_LOGGER
from matrixrun.node.log_forwarding import LogForwarder

logger = logging.getLogger(__name__)

_START_ATTEMPTS = 3
_CALL_TIMEOUT = 600.0
# A run that is stopping waits only this long for a call, so that it ends before its CI system kills it.
_STOPPING_TIMEOUT = 5.0
_POLL_SECONDS = 0.2
_CODE = (
    f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import main;"
    " main(int(sys.argv[2]))"
)

# A function of a module's top level. Its context starts or joins Ray, and yields the object to be called.
Opener = Callable[..., AbstractContextManager[Any]]
_Call = tuple[str, tuple[Any, ...]]  # A method's name and its arguments.


class TransientRayError(RunError):
    """Ray failed in a way that may not happen at another start."""


class RayProcess:
    """Calls the methods of an object in the child process. `is_stopping` shortens the wait for an answer."""

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self.is_stopping = is_stopping
        self._connection, child_end = Pipe()
        self._awaiting_answer = False
        self._deferred: list[_Call] = []
        path = json.dumps([os.fspath(folder) for folder in sys.path])
        try:
            with child_end:
                # In a session of its own, Ray does not receive the signals of the runner's process group.
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-c", _CODE, path, str(child_end.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[child_end.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            raise RunError(f"cannot start a process for Ray: {error}") from error

    @classmethod
    def start(
        cls, opener: Opener, *arguments: Any, is_stopping: Callable[[], bool] = lambda: False
    ) -> "RayProcess":
        """Enter `opener(*arguments)` in a new process. After a transient error, try again in another."""
        import tenacity

        def start_once() -> RayProcess:
            with contextlib.ExitStack() as stack:
                process = stack.enter_context(contextlib.closing(cls(is_stopping)))
                process._exchange((PACKAGE_LOGGER.getEffectiveLevel(), opener, arguments))
                stack.pop_all()
            return process

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientRayError),
            stop=lambda state: state.attempt_number >= _START_ATTEMPTS or is_stopping(),
            wait=tenacity.wait_exponential(),
            before_sleep=lambda state: logger.info(
                "Trying again after attempt %d: %s",
                state.attempt_number,
                state.outcome and state.outcome.exception(),
            ),
            reraise=True,
        )
        return retrying(start_once)

    def call(self, method: str, *arguments: Any) -> Any:
        calls, self._deferred = [*self._deferred, (method, arguments)], []
        return self._exchange(calls)

    def defer(self, method: str, *arguments: Any) -> None:
        """Make this call just before the next `call`, which also raises its error."""
        self._deferred.append((method, arguments))

    def tree(self) -> list[processes.Process]:
        """Return the child process and its descendants."""
        child = processes.get_process(self._child.pid)
        return [child, *processes.descendants(child.pid)] if child else []

    def close(self) -> None:
        """Let the child leave Ray if it still answers, and then kill its process group."""
        if not self._awaiting_answer:
            self.is_stopping = lambda: True
            with contextlib.suppress(RunError):
                self._exchange(None)
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def _exchange(self, request: Any) -> Any:
        if self._awaiting_answer:
            raise RunError("lost Ray")
        self._awaiting_answer = True
        try:
            self._connection.send(request)
            self._wait_for_answer()
            result, error, messages = self._connection.recv()
        except (OSError, EOFError):
            raise TransientRayError(
                "lost Ray: the process that was connected to it ended, as it does when the GCS or raylet dies"
            ) from None
        self._awaiting_answer = False
        for message in messages:
            logging.getLogger(message.logger).log(message.level, "%s", message.text)
        if error:
            raise error
        return result

    def _wait_for_answer(self) -> None:
        # Polls are counted, because the clock would also count the time for which the run was suspended.
        waited, poller = 0.0, select.poll()
        poller.register(self._connection, select.POLLIN)
        while not poller.poll(_POLL_SECONDS * 1000):
            waited += _POLL_SECONDS
            if waited > (_STOPPING_TIMEOUT if self.is_stopping() else _CALL_TIMEOUT):
                raise RunError(f"Ray did not answer for {waited:.0f} s")


def main(descriptor: int) -> None:
    """Serve the runner's calls until it sends None or dies."""
    try:
        os.set_inheritable(descriptor, False)
        _serve(Connection(descriptor))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    level, opener, arguments = connection.recv()
    logs = LogForwarder(level)
    PACKAGE_LOGGER.propagate = False

    def answer(function: Callable[..., Any], *arguments: Any) -> None:
        result, failure = None, None
        try:
            result = function(*arguments)
        except RunError as error:
            failure = error
        except Exception:
            # Ray's own exceptions are sent as text, because to unpickle one the runner would import Ray.
            failure = RunError(f"a call to Ray failed:\n{traceback.format_exc().rstrip()}")
        connection.send((result, failure, logs.drain()))

    targets = []
    with contextlib.ExitStack() as stack:
        answer(lambda: targets.append(stack.enter_context(opener(*arguments))))
        while calls := connection.recv():
            answer(_make_calls, targets[0], calls)
        answer(stack.close)


def _make_calls(target: Any, calls: list[_Call]) -> Any:
    """Make the calls in order, and return the result of the last."""
    results = [getattr(target, method)(*arguments) for method, arguments in calls]
    return results[-1]
