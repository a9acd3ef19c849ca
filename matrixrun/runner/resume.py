"""Resumes an earlier run, or selects its cells to run them again."""

import dataclasses
import datetime
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from matrixrun.cell import outputs
from matrixrun.config.load import change_settings
from matrixrun.config.overrides import override_key
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.core.events import RunResumed
from matrixrun.core.masking import Secrets
from matrixrun.matrix.expand import Matrix, expand
from matrixrun.report.terminal.screen import SafeStream
from matrixrun.report.text import printable
from matrixrun.results.run import Run
from matrixrun.runner.cluster_session import ClusterSession
from matrixrun.runner.execution import FinishedRun, execute_plan
from matrixrun.runner.planning import make_plan
from matrixrun.runner.request import RunRequest
from matrixrun.runner.restore_secrets import SecretRestorer
from matrixrun.storage.history.store import history_path, load_history
from matrixrun.storage.journal import read_run
from matrixrun.storage.run_folder import open_folder

_CONFIG_DIR_FLAG = "--config-dir="


def resume(path: str | Path, overrides: Sequence[str], stream: TextIO) -> FinishedRun:
    """Run the unfinished cells from their stored configs. `budget` and `max_failures` must be given again."""
    with open_folder(path) as folder:
        run = read_run(folder)
        if len(run.records) < run.started.cells:
            raise ConfigError(
                str(path), "this run ended before it had stored all of its cells", "start it anew"
            )
        if run.ended and run.ended.stop == "shard_missing":
            raise ConfigError(str(path), f"{run.cut_short}", "run that shard, and merge them all again")
        restorer = SecretRestorer(run)
        unlimited = dataclasses.replace(run.started.settings, budget=None, max_failures=None)
        settings = change_settings(
            unlimited, restorer.take_overrides(overrides), ("budget", "max_failures", "cluster")
        )
        request = _stored_request(run, (), restorer)

        def read_suites() -> Matrix:
            context = dataclasses.replace(request.loaded.context, environ=restorer.environ)
            if now := next((suite.now for suite in run.started.suites if suite.now), None):
                context = dataclasses.replace(context, now=datetime.datetime.fromtimestamp(now).astimezone())
            loaded = dataclasses.replace(request.loaded, context=context)
            return expand(loaded, settings.device or "cpu")

        unfinished = [record.cell for record in run.records.values() if not record.finished]
        baselines = _finished_baselines(run, unfinished)
        restored = restorer.restore_cells([*unfinished, *baselines], read_suites)
        cells = restored[: len(unfinished)]
        restorer.find_in_files(_answers_to_compare(run, [*unfinished, *baselines], folder))
        restorer.require_all(str(path))
        with ClusterSession(settings, request.cwd, request.conf_dirs, restorer.environ) as session:
            history = load_history(history_path(settings, request.cwd))
            matrix = Matrix(run.started.suites, cells, cwd=request.cwd)
            plan = make_plan(matrix, settings, session.nodes, history, restorer.environ)
            # Skipping an unfit cell here would turn a run that was cut short green.
            if unfit := next((skip for skip in plan.skips.values() if skip.rule is None), None):
                raise ConfigError(
                    str(path), f"{unfit.cell} does not fit here: {unfit.reason}", "resume it where it fits"
                )
            session.prepare(plan)
            # The secrets of the finished baseline cells are needed to unmask their answers.
            plan = dataclasses.replace(plan, cells=restored)
            secrets = Secrets(cells=restored, environ=restorer.environ)
            resumed = RunResumed(time=time.time(), nodes=session.nodes)
            return execute_plan(run, secrets, [resumed], plan, session, folder, stream)


def _finished_baselines(run: Run, cells: Sequence[Cell]) -> list[Cell]:
    keys = {cell.baseline for cell in cells}
    return [record.cell for key, record in run.records.items() if key in keys and record.finished]


def _answers_to_compare(run: Run, cells: Sequence[Cell], folder: Path) -> list[Path]:
    """Return the stored answers of those cells that have a baseline cell, or are one."""
    keys = {key for cell in cells if cell.baseline in run.records for key in (cell.key, cell.baseline) if key}
    attempts = (attempt for key in sorted(keys) for attempt in run.records[key].attempts)
    return [folder / attempt.out / outputs.FILE for attempt in attempts if attempt.out and not attempt.cause]


def select_red_cells(path: str | Path, overrides: Sequence[str]) -> RunRequest | None:
    """Select a run's red cells from the current suites, since a rerun usually follows a fix."""
    with open_folder(path) as folder:
        run = read_run(folder)
    red = [key for key, record in run.records.items() if run.judgement(record).red]
    if not red:
        return None
    return dataclasses.replace(request_from_run(run, overrides, str(path)), cells=red)


def request_from_run(run: Run, overrides: Sequence[str], where: str) -> RunRequest:
    """Rebuild a run's request, with the secrets in its arguments restored."""
    restorer = SecretRestorer(run)
    request = _stored_request(run, overrides, restorer)
    restorer.require_all(where)
    return request


def _stored_request(run: Run, overrides: Sequence[str], restorer: SecretRestorer) -> RunRequest:
    """Rebuild a run's request, in its working folder, with these overrides on top."""
    arguments = run.started.arguments
    stored = [argument for argument in arguments if not argument.startswith("-")]
    replaced = {override_key(argument) for argument in overrides}
    given = [_with_absolute_reports_dir(argument) for argument in overrides]
    # A run's folder may have been moved to another machine, with its project.
    cwd = Path(run.started.folder) if Path(run.started.folder).is_dir() else Path.cwd()
    if not cwd.samefile("."):
        SafeStream(sys.stderr).write(f"Working in {printable(str(cwd))}, as that run did.\n")
    return RunRequest(
        overrides=[
            *(restorer.fill(argument) for argument in stored if override_key(argument) not in replaced),
            *given,
        ],
        cwd=cwd,
        multirun="-m" in arguments,
        config_dirs=[
            Path(argument.removeprefix(_CONFIG_DIR_FLAG))
            for argument in arguments
            if argument.startswith(_CONFIG_DIR_FLAG)
        ],
    )


def _with_absolute_reports_dir(override: str) -> str:
    """Resolve `reports.dir` against the caller's folder, which may not be the run's."""
    key, _, value = override.partition("=")
    is_plain_path = value[:1] not in "'\"~" and value.lower() != "null"
    if override_key(override) == "reports.dir" and is_plain_path:
        return f"{key}={Path(value).absolute()}"
    return override
