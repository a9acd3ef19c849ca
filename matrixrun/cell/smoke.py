"""The function of the smoke suite, and an example of one."""

import os
from typing import Any

_WORD = "MATRIXRUN_SMOKE_WORD"


def fresh_process(config: Any) -> None:
    """Passes if no other cell has run in this process."""
    if _WORD in os.environ:
        raise AssertionError(f"this process has already run the cell for {os.environ[_WORD]!r}")
    os.environ[_WORD] = str(config.vars.word)
    print(f"{config.vars.word}: attempt {os.environ['MATRIXRUN_ATTEMPT']}, in process {os.getpid()}")
