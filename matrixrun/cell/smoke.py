"""The function that the smoke suite runs, which is also an example of a cell's `function`."""

import os
from typing import Any

_WORD_VARIABLE = "MATRIXRUN_SMOKE_WORD"


def fresh_process(config: Any) -> None:
    """Pass if no other cell has run in this process."""
    if _WORD_VARIABLE in os.environ:
        raise AssertionError(f"this process has already run the cell for {os.environ[_WORD_VARIABLE]!r}")
    os.environ[_WORD_VARIABLE] = str(config.vars.word)
    print(f"{config.vars.word}: attempt {os.environ['MATRIXRUN_ATTEMPT']}, in process {os.getpid()}")
