"""The Python API. It returns small types of its own, so that internal types can change."""

import copy
import io
import os
import signal
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO, final

from matrixrun.core.errors import ConfigError as ConfigError
from matrixrun.core.errors import ExitCode
from matrixrun.core.errors import RunError as RunError
from matrixrun.report.commands import rerun_command
from matrixrun.results.run import CellRecord, Run
from matrixrun.runner.planning import expand_locally, make_plan
from matrixrun.runner.request import RunRequest

_StrPath = str | os.PathLike[str]
_SIGNALS = {ExitCode.INTERRUPTED: signal.SIGINT, ExitCode.TERMINATED: signal.SIGTERM}


@final
@dataclass(frozen=True, kw_only=True)
class Cell:
    """One point of a matrix. `config` is nested and resolved, in seconds and bytes."""

    suite: str
    id: str
    axes: Mapping[str, Any]
    config: Mapping[str, Any]


@final
@dataclass(frozen=True, kw_only=True)
class PlannedCell:
    """A cell's place in a plan, in seconds from the start. A skipped cell has only the reason, in `skip`."""

    suite: str
    id: str
    axes: Mapping[str, Any]
    skip: str | None
    start: float | None
    end: float | None
    node: str | None
    gpus: tuple[str, ...]


@final
@dataclass(frozen=True, kw_only=True)
class Plan:
    """A schedule, predicted to take `makespan` seconds. No schedule is shorter than `lower_bound`."""

    cells: tuple[PlannedCell, ...]
    makespan: float
    lower_bound: float


@final
@dataclass(frozen=True, kw_only=True)
class Cause:
    """The root cause of a failure. `code` is the failing source line, and `line` its log line, from 1."""

    type: str
    message: str
    kind: str
    code: str | None
    line: int | None


@final
@dataclass(frozen=True, kw_only=True)
class CellResult:
    """A cell's verdict. `log` and `out` belong to the deciding attempt, and `rerun` is a shell command."""

    suite: str
    id: str
    axes: Mapping[str, Any]
    verdict: str
    red: bool
    reason: str
    cause: Cause | None
    rules: tuple[str, ...]
    log: Path | None
    out: Path | None
    rerun: str


@final
@dataclass(frozen=True, kw_only=True)
class RunResult:
    """A finished run, with the exit code of the command line and the folder of its reports."""

    cells: tuple[CellResult, ...]
    exit_code: int
    folder: Path


@final
class Selection:
    """The cells that some overrides and filters select. Create one with `load`."""

    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._matrix, self._settings, self._nodes = expand_locally(request)

    @cached_property
    def cells(self) -> tuple[Cell, ...]:
        """The cells as they are on this machine, or on the one that `cluster.*` describes."""
        # Cells share parts of their configs, so a caller's change to one would reach the others and the run.
        return tuple(
            Cell(
                suite=cell.suite, id=cell.id, axes=copy.deepcopy(cell.axes), config=copy.deepcopy(cell.config)
            )
            for cell in self._matrix.cells
        )

    def plan(self) -> Plan:
        """Return the schedule that `matrixrun plan` shows, without starting anything."""
        plan = make_plan(self._matrix, self._settings, self._nodes, self._request.history)
        cells = []
        for cell in plan.cells:
            skip, slot = plan.skips.get(cell.key), plan.schedule.slots.get(cell.key)
            cells.append(
                PlannedCell(
                    suite=cell.suite,
                    id=cell.id,
                    axes=copy.deepcopy(cell.axes),
                    skip=skip.reason if skip else None,
                    start=slot.start if slot else None,
                    end=slot.end if slot else None,
                    node=slot.node if slot else None,
                    gpus=slot.gpus if slot else (),
                )
            )
        return Plan(
            cells=tuple(cells), makespan=plan.schedule.makespan, lower_bound=plan.schedule.lower_bound
        )

    def run(self, *, output: TextIO | None = None) -> RunResult:
        """Run the cells and write the reports. Progress goes to `output`, by default standard output."""
        from matrixrun.runner.execution import run_request

        finished = run_request(self._request, output or sys.stdout or io.StringIO())
        # The run has added to the history, so the next plan must read it again.
        vars(self._request).pop("history", None)
        run, folder = finished.run, finished.folder.absolute()
        # The run caught the signal to write its reports. Raise it again, or a loop would start its next run.
        if number := _SIGNALS.get(run.exit_code):
            signal.raise_signal(number)
        cells = tuple(_cell_result(run, record, folder) for record in run.records.values())
        return RunResult(cells=cells, exit_code=int(run.exit_code), folder=folder)


def load(
    *overrides: str,
    multirun: bool = False,
    only: str | Iterable[str] = (),
    cells: str | Iterable[str] = (),
    config_dirs: _StrPath | Iterable[_StrPath] = (),
    cwd: _StrPath = ".",
) -> Selection:
    """Read suites as the command line does, with one override in each argument. Raises ConfigError."""
    for override in overrides:
        if not isinstance(override, str):
            raise TypeError(f"an override is text, not {override!r}: write load(*overrides) for a list")
    if not Path(cwd).is_dir():
        raise ConfigError(f"cwd={os.fspath(cwd)}", "there is no such folder")
    request = RunRequest(
        overrides=overrides,
        multirun=multirun,
        only=_as_tuple(only),
        cells=_as_tuple(cells),
        config_dirs=[Path(folder) for folder in _as_tuple(config_dirs)],
        cwd=Path(cwd).resolve(),
    )
    return Selection(request)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | os.PathLike) else tuple(value)


def _cell_result(run: Run, record: CellRecord, folder: Path) -> CellResult:
    cell, judgement = record.cell, run.judgement(record)
    cause, attempt = judgement.cause, judgement.attempt or next(reversed(record.attempts), None)
    return CellResult(
        suite=cell.suite,
        id=cell.id,
        axes=copy.deepcopy(cell.axes),
        verdict=judgement.verdict,
        red=judgement.red,
        reason=judgement.reason,
        cause=Cause(type=cause.type, message=cause.message, kind=cause.kind, code=cause.code, line=cause.line)
        if cause
        else None,
        rules=tuple(rule.name for rule in judgement.rules),
        log=folder / attempt.log if attempt and attempt.log else None,
        out=folder / attempt.out if attempt and attempt.out else None,
        rerun=rerun_command(run, cell),
    )
