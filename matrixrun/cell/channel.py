"""What a cell tells its supervisor: phases, progress and its result."""

import json
import os
import time
from typing import Any

_PULSE_SECONDS = 1.0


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


class Heartbeat:
    """Counts an engine's steps. A batch is one silent call, so only they tell slow from hung."""

    def __init__(self) -> None:
        self._steps, self._told = 0, time.monotonic()

    def beat(self) -> None:
        self._steps += 1
        if time.monotonic() - self._told >= _PULSE_SECONDS:
            self._told = time.monotonic()
            send(progress=self._steps)
