"""What a cell tells its supervisor: phases, progress and its result."""

import json
import os
from typing import Any


def send(**message: Any) -> None:
    """Append one line to the attempt's channel. Any process of the cell may call it."""
    path = os.environ.get("MATRIXRUN_CHANNEL")
    if not path:
        return
    # One write to a file opened for appending, so that lines of several processes never mix.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, json.dumps(message).encode() + b"\n")
    finally:
        os.close(descriptor)
