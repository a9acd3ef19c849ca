"""Runs `workload.checks.function` in the cell, which can import the user's modules and has a timeout."""

import inspect
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matrixrun.cell import debugger, outputs
from matrixrun.cell.driver import Failed, resolve
from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.cause import Cause
from matrixrun.core.config import WorkloadConfig

_MAX_QUOTED = 300


def import_function(reference: str) -> Callable[..., Any]:
    function: Callable[..., Any] = resolve(reference)
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"{reference} must be a plain function, or its body would not run")
    return function


def prepare(workload: WorkloadConfig) -> Callable[[], None]:
    """Import the user's function, and return a check to call once the answers are stored."""
    reference = workload.checks["function"]
    function = import_function(reference)
    rows = {row.number: row for batch in load_batches(workload) for row in batch.rows}

    def check() -> None:
        out = Path(os.environ["MATRIXRUN_OUT"])
        for answer in (answer for answer in outputs.read(out) if answer.row in rows):
            try:
                returned = function(rows[answer.row], answer)
                problem = None if returned is None or returned else f"returned {returned!r}"
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                debugger.post_mortem(error)
                problem = f"raised {traceback.format_exception_only(error)[-1].strip()}"
            if problem:
                prompt, text = rows[answer.row].question()[:_MAX_QUOTED], answer.text[:_MAX_QUOTED]
                message = f"function: row {answer.row} ({prompt!r}): {reference} {problem}, found {text!r}"
                raise Failed(message, vars(Cause(type="CheckFailed", message=message, kind="assertion")))

    return check
