"""Quotes the end of the attempt's log, for a server whose errors are not Python's tracebacks."""

import os
import re
from pathlib import Path

from matrixrun.cell.processes import wait_until

_MARKER = "The cell has stopped waiting for the server."
_OWN_LINES = ("Waiting for the server", "$ ")
_TAIL_BYTES = 65536
_TAIL_LINES = 15
_MAX_LENGTH = 300
_WAIT_SECONDS = 5.0
_ERROR = re.compile(r"(?i:\b(error|fatal|failed|panic|assert|cannot|out of memory)\b)|^[\d.]+ E ")


def quote_error() -> str:
    """Return a clause with the first error among the last lines, or else the last line. It may be empty."""
    path = Path(os.environ.get("MATRIXRUN_OUT", "") + ".log")
    if not path.is_file():
        return ""
    # The supervisor writes the log in order, so it has the server's lines once it has this one.
    print(_MARKER, flush=True)
    wait_until(lambda: _MARKER in _read_tail(path), _WAIT_SECONDS)
    lines = [line.strip() for line in _read_tail(path).partition(_MARKER)[0].splitlines()]
    lines = [line for line in lines if line and not line.startswith(_OWN_LINES)][-_TAIL_LINES:]
    if error := next(filter(_ERROR.search, lines), None):
        return f"; it logged: {error[:_MAX_LENGTH]}"
    return f"; its last line was: {lines[-1][:_MAX_LENGTH]}" if lines else ""


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
