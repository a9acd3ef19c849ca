"""Copies the log of lm-evaluation-harness to the attempt's, and finds the requests that failed in it."""

import re
import sys
import threading
from collections.abc import Iterable

_BAD_STATUS = re.compile(
    r"(?:API request failed(?:!| with error message:) |\] Exception:)(.*)[.,] [Rr]etrying"
)
# The harness gives such a row an empty answer and goes on, which would count as a wrong answer.
_BAD_REPLY = re.compile(r"Could not parse generations: (.*)")
_MAX_LENGTH = 1000
_END_SECONDS = 5.0  # A process that the harness left may hold the pipe open.


class RequestFailed(Exception):
    """Raised if a request of the harness failed. An error in the server's log outranks it as the cause."""


class HarnessLog:
    """Reads the harness's standard error in a thread, from the moment that it is created."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._bad_status: str | None = None
        self._bad_reply: str | None = None
        self._thread = threading.Thread(target=self._copy, args=(lines,), daemon=True)
        self._thread.start()

    def wait_for_end(self) -> None:
        self._thread.join(_END_SECONDS)

    def raise_for_bad_reply(self) -> None:
        if self._bad_reply:
            raise RequestFailed(f"a reply to lm_eval is not in OpenAI's format ({self._bad_reply})")

    def raise_for_bad_status(self) -> None:
        """Call this only once the harness has failed, since `max_retries` may let it recover."""
        if self._bad_status:
            raise RequestFailed(f"a request of lm_eval failed: {self._bad_status}")

    def _copy(self, lines: Iterable[str]) -> None:
        for line in lines:
            print(line, end="", file=sys.stderr, flush=True)
            if found := _BAD_STATUS.search(line):
                self._bad_status = self._bad_status or found[1][:_MAX_LENGTH]
            elif found := _BAD_REPLY.search(line):
                self._bad_reply = self._bad_reply or found[1][:_MAX_LENGTH]
