"""Prints text and JSON that may contain secrets or control characters."""

import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from matrixrun.core.errors import RunError
from matrixrun.report.text import escape_ci_commands, printable


def open_closed_streams() -> None:
    """Point each closed standard stream at /dev/null, or the next file to be opened would take its place."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _discard(descriptor)
            mode = "w" if descriptor else "r"
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False))


def write(text: str, stream: TextIO | None = None) -> None:
    """Write and flush. Standard output may raise BrokenPipeError or RunError. Standard error never raises."""
    stream = stream or sys.stdout
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # Python flushes the stream again at exit, and a failure there would change the exit code.
        _discard(stream.fileno())
        if stream is sys.stderr:
            return
        if isinstance(error, BrokenPipeError):
            raise
        raise RunError(f"cannot write to standard output: {error.strerror}") from error


def _discard(descriptor: int) -> None:
    devnull = os.open(os.devnull, os.O_RDWR)
    if devnull == descriptor:
        os.set_inheritable(descriptor, True)
    else:
        os.dup2(devnull, descriptor)
        os.close(devnull)


def sanitize(text: str) -> str:
    """Mask secrets, and escape whatever a terminal or a CI agent would take as a command."""
    from matrixrun.core.masking import Secrets

    masked = Secrets(sys.argv[1:]).mask(text)
    return "\n".join(escape_ci_commands(printable(line)) for line in masked.split("\n"))


def print_text(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    write(sanitize(text).encode(encoding, "backslashreplace").decode(encoding) + "\n", stream)


def print_error(text: str) -> None:
    print_text(f"matrixrun: {text}", sys.stderr)


def publish_summary(folder: Path) -> None:
    """Append the run's summary to the CI job's page. A failure is printed, and does not fail the run."""
    from matrixrun.report.markdown import append_step_summary

    if problem := append_step_summary(folder):
        print_error(problem)


def print_json(document: Any) -> None:
    from matrixrun.core.masking import Secrets

    secrets, text = Secrets(sys.argv[1:]), json.dumps(document)
    if any(json.dumps(secret)[1:-1] in text for secret in secrets):
        text = json.dumps(secrets.mask(document))
    # `##[` is a command to a CI agent anywhere in a line. The JSON escape hides it and reads the same.
    write(text.replace("##", "#\\u0023") + "\n")
