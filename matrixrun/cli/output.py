"""Prints text that may hold anything."""

import json
import sys
from typing import Any, TextIO

from matrixrun.report.text import inert, printable


def say(text: str, stream: TextIO | None = None) -> None:
    """Users' text stays text: it can neither drive the terminal nor give a CI agent a command."""
    stream = stream or sys.stdout
    safe = "\n".join(inert(printable(line)) for line in text.split("\n"))
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def complain(text: str) -> None:
    say(f"matrixrun: {text}", sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document), flush=True)
