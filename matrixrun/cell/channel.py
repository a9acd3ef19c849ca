"""A cell's link to its supervisor: it reads its config from MATRIXRUN_CELL, and writes MATRIXRUN_CHANNEL."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matrixrun.cell import json_lines
from matrixrun.core.cause import Cause

_HEARTBEAT_INTERVAL = 1.0
# Each message starts with a tab, which its JSON never contains, to set it off from an unfinished line.
_MESSAGE_START = b"\t"
# A line of the log that starts like this begins the output of the test that it names, or ends one's.
TEST_MARKER = "[matrixrun: test] "

_pinned_path: str | None = None


@dataclass(frozen=True)
class PhaseStarted:
    name: str


@dataclass(frozen=True)
class Progress:
    """The cell has advanced. Like every other message, it resets the timer of `timeout.silence`."""

    steps: int


@dataclass(frozen=True)
class LeakFound:
    kind: str
    detail: str


@dataclass(frozen=True)
class Note:
    """A sentence that the reports show with the attempt."""

    text: str


@dataclass(frozen=True)
class PytestError:
    cause: Cause  # The supervisor replaces it with the cause that it finds in the traceback, if any.
    traceback: str = ""


@dataclass(frozen=True, kw_only=True)
class PytestReport:
    """What is known so far of a test or a subtest. Most fields are those of `PytestResult`."""

    name: str
    subtest: str | None = None
    outcome: str = "not_run"
    seconds: float = 0.0
    reason: str = ""
    errors: Sequence[PytestError] = ()
    properties: Sequence[Sequence[str]] = ()
    is_running: bool = False  # From the start of its set-up to the end of its teardown.


@dataclass(frozen=True)
class WorkloadDone:
    """A cell has passed on a shared engine, which now waits for the next cell."""

    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Result:
    """The last message. It reports a pass unless `skipped` or `cause` is set."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    skipped: str | None = None  # The reason.
    cause: Cause | None = None
    # Only the task `environment` sends these two.
    versions: Mapping[str, str] = field(default_factory=dict)
    import_path: Sequence[str] = ()


CellMessage = PhaseStarted | Progress | LeakFound | Note | PytestReport | WorkloadDone | Result


def read_config() -> dict[str, Any]:
    config: dict[str, Any] = json.loads(Path(os.environ["MATRIXRUN_CELL"]).read_bytes())
    return config


def pin_path() -> None:
    """Keep sending to the current channel, whatever the cell's code does to `os.environ` later."""
    global _pinned_path
    _pinned_path = os.environ.get("MATRIXRUN_CHANNEL")


def send(message: CellMessage) -> None:
    """Append a message to the attempt's channel. Any process of the cell may call this."""
    path = _pinned_path or os.environ.get("MATRIXRUN_CHANNEL")
    if not path:
        return
    # A single write to a file that is open for appending keeps the lines of several processes apart.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, _MESSAGE_START + json_lines.encode(message))
    finally:
        os.close(descriptor)


def note(text: str) -> None:
    """Put a sentence in the attempt's log and in its reports."""
    print(text, flush=True)
    send(Note(text))


def decode(line: bytes) -> CellMessage:
    """Raises ValueError for a line that is no message, or has a field of the wrong type."""
    message: CellMessage = json_lines.decode(
        line.rpartition(_MESSAGE_START)[2], CellMessage, nested=[Cause, PytestError]
    )
    json_lines.check_fields(message)
    return message


class Heartbeat:
    """Reports an engine's steps as progress, at most once a second.

    A batch is one call that prints nothing, so only its steps distinguish a slow engine from a hung one.
    """

    def __init__(self) -> None:
        self._steps, self._last_sent = 0, time.monotonic()

    def beat(self) -> None:
        self._steps += 1
        if time.monotonic() - self._last_sent >= _HEARTBEAT_INTERVAL:
            self._last_sent = time.monotonic()
            send(Progress(self._steps))
