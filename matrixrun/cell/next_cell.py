"""Lets the process of a shared engine wait for the next cell, which its supervisor announces in a pipe."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from matrixrun.cell import channel
from matrixrun.cell.driver import Config, Metrics

PIPE_VARIABLE = "MATRIXRUN_NEXT_CELL"  # It names the pipe, and is set only for an engine that is shared.


@dataclass(frozen=True)
class NextCell:
    """The cell that uses the engine next."""

    config: Config
    variables: Mapping[str, str]  # Those of its attempt, such as MATRIXRUN_OUT.


def wait(pipe: str, metrics: Metrics) -> NextCell | None:
    """Report that the current cell has passed, and return the next one with its variables set."""
    channel.send(channel.WorkloadDone(metrics))
    # Output wakes the supervisor at once, which a message does not.
    print("The workload is done.", flush=True)
    with Path(pipe).open("rb") as file:
        variables: dict[str, str] | None = json.loads(file.readline())
    if variables is None:
        return None
    os.environ.update(variables)
    return NextCell(channel.read_config(), variables)
