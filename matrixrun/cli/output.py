"""Prints text that may hold anything."""

import json
import sys
from pathlib import Path
from typing import Any, TextIO

from matrixrun.report.text import escape_ci_commands, printable


def sanitize(text: str) -> str:
    """Mask secrets, and escape whatever a terminal or a CI agent would take as a command."""
    from matrixrun.core.masking import Secrets

    masked = Secrets(sys.argv[1:]).mask(text)
    return "\n".join(escape_ci_commands(printable(line)) for line in masked.split("\n"))


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(sanitize(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def complain(text: str) -> None:
    say(f"matrixrun: {text}", sys.stderr)


def publish_summary(folder: Path) -> None:
    """A summary that CI cannot take is no reason to fail a run."""
    from matrixrun.report.markdown import append_step_summary

    if problem := append_step_summary(folder):
        complain(problem)


def print_json(document: Any) -> None:
    from matrixrun.core.masking import Secrets

    secrets, text = Secrets(sys.argv[1:]), json.dumps(document)
    if any(json.dumps(secret)[1:-1] in text for secret in secrets):
        text = json.dumps(secrets.mask(document))
    # `##[` is a command to a CI agent anywhere in a line. JSON has another way to write it.
    print(text.replace("##", "#\\u0023"), flush=True)
