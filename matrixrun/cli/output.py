"""Prints text and JSON that may contain secrets or control characters."""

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


def print_text(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(sanitize(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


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
    print(text.replace("##", "#\\u0023"), flush=True)
