"""Runs one cell in this terminal. It is a run like any other, of a plan without time limits or retries."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from matrixrun.cluster.interface import Cluster
from matrixrun.core.cell import UNSET, Cell, assign
from matrixrun.core.config import CellConfig, TimeoutConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.settings import Settings
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.filters import pick
from matrixrun.report.commands import cell_option
from matrixrun.runner.cluster_session import ClusterSession
from matrixrun.runner.execution import FinishedRun, run_plan
from matrixrun.runner.planning import RunPlan, expand_for, make_plan
from matrixrun.runner.request import RunRequest
from matrixrun.runner.terminal import TerminalCluster

_MAX_CHOICES = 20
_NO_LIMITS = {
    **{f"timeout.{field.name}": 0 for field in dataclasses.fields(TimeoutConfig) if field.name != "raw"},
    "retry.attempts": 1,
}


class _DebugSession(ClusterSession):
    """A session whose cluster connects the cell `cell_key` to this terminal."""

    cell_key = ""

    @contextlib.contextmanager
    def open(self, plan: RunPlan, folder: Path, is_stopping: Callable[[], bool]) -> Iterator[Cluster]:
        with (
            super().open(plan, folder, is_stopping) as cluster,
            contextlib.closing(TerminalCluster(cluster, self.cell_key)) as connected,
        ):
            yield connected


def debug_request(request: RunRequest, stream: TextIO) -> FinishedRun:
    """Run the one cell that the request picks. A baseline cell that its verdict needs runs as usual."""
    session = _DebugSession(request.settings, request.cwd, request.conf_dirs)
    with session:
        matrix, settings, nodes = expand_for(request, session.nodes)
        session.cell_key = key = picked_cell(matrix, request, "debug").key
        matrix = dataclasses.replace(
            matrix,
            cells=tuple(_without_limits(cell) if cell.key == key else cell for cell in matrix.cells),
            notices=(*matrix.notices, _notice()),
        )
        plan = make_plan(matrix, _debug_settings(settings), nodes, request.history)
        return run_plan(plan, session, request.arguments, request.cwd, stream, progress=False)


def picked_cell(matrix: Matrix, request: RunRequest, command: str) -> Cell:
    """Return the one cell that the request picks, for a command that takes only one."""
    cells = pick(matrix, request.only, request.cells) if len(matrix.cells) > 1 else matrix.cells
    if len(cells) == 1:
        return cells[0]
    if not cells:
        raise ConfigError(command, "this picks no cell", " ".join(matrix.notices) or None)
    has_one_suite = len(matrix.suites) == 1
    choices = [cell_option(cell.id if has_one_suite else cell.key) for cell in cells[:_MAX_CHOICES]]
    if len(cells) > _MAX_CHOICES:
        choices.append(f"... and {len(cells) - _MAX_CHOICES:,} more, which `matrixrun plan` lists")
    raise ConfigError(
        command, f"it runs one cell, and this picks {len(cells):,}", "\n    ".join(["choose one:", *choices])
    )


def _without_limits(cell: Cell) -> Cell:
    """Turn off timeouts and retries, also where a workaround sets them or a flaky rule asks for a retry."""
    config = cell.config
    for role in CellConfig(config).roles:
        config = assign(config, f"roles.{role}.timeout", UNSET)
    for key, value in _NO_LIMITS.items():
        config = assign(config, key, value)
    patches = {
        name: {key: _NO_LIMITS.get(key, value) for key, value in patch.items()}
        for name, patch in cell.patches.items()
    }
    rules = tuple(rule for rule in cell.rules if rule.action != "flaky")
    return dataclasses.replace(cell, config=config, patches=patches, rules=rules)


def _debug_settings(settings: Settings) -> Settings:
    # A named folder does not become reports/latest.
    folder = settings.reports.dir or f"reports/debug/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    reports = dataclasses.replace(settings.reports, dir=folder)
    return dataclasses.replace(
        settings, reports=reports, history=None, repeat=1, budget=None, max_failures=None
    )


def _notice() -> str:
    keys = " Ctrl-C goes to the cell, and Ctrl-\\ ends it at any time." if os.isatty(0) else ""
    return f"Debugging: timeouts, retries, repeats and the history are off.{keys}"
