"""Going on from an earlier run."""

import dataclasses
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from matrixrun.config.load import change_settings
from matrixrun.config.overrides import override_key
from matrixrun.core.errors import ConfigError
from matrixrun.core.events import RunResumed
from matrixrun.core.masking import Secrets
from matrixrun.matrix.expand import Matrix, expand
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

_CONFIG_DIR = "--config-dir="


def resume(path: str | Path, overrides: Sequence[str], stream: TextIO) -> FinishedRun:
    """From the configs that the run stored. Limits that may have cut it short hold only if given again."""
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
        settings = change_settings(unlimited, restorer.take(overrides), ("budget", "max_failures", "cluster"))
        selection = _selection_of(run, (), restorer)
        stored = [record.cell for record in run.records.values() if not record.finished]
        left = restorer.cells(
            stored,
            lambda: expand(
                dataclasses.replace(selection.loaded, environ=restorer.environ), settings.device or "cpu"
            ),
        )
        restorer.require_all(str(path))
        with ClusterSession(settings, selection.cwd, selection.conf_dirs, restorer.environ) as venue:
            history = load_history(history_path(settings, selection.cwd))
            plan = make_plan(
                Matrix(run.started.suites, left), settings, venue.nodes, history, restorer.environ
            )
            # Skipping them here would turn a run that was cut short green.
            if unfit := next((skip for skip in plan.skips.values() if skip.rule is None), None):
                raise ConfigError(
                    str(path), f"{unfit.cell} does not fit here: {unfit.reason}", "resume it where it fits"
                )
            venue.prepare(plan)
            return execute_plan(
                run,
                Secrets((), left, restorer.environ),
                [RunResumed(time=time.time(), nodes=venue.nodes)],
                plan,
                venue,
                folder,
                stream,
            )


def select_red_cells(path: str | Path, overrides: Sequence[str]) -> RunRequest | None:
    """From the suites as they are now, since a rerun mostly follows a fix."""
    with open_folder(path) as folder:
        run = read_run(folder)
    red = [key for key, record in run.records.items() if run.judgement(record).red]
    if not red:
        return None
    return dataclasses.replace(request_from_run(run, overrides, str(path)), cells=red)


def request_from_run(run: Run, overrides: Sequence[str], where: str) -> RunRequest:
    """With the secrets that the run's arguments held."""
    restorer = SecretRestorer(run)
    selection = _selection_of(run, overrides, restorer)
    restorer.require_all(where)
    return selection


def _selection_of(run: Run, overrides: Sequence[str], restorer: SecretRestorer) -> RunRequest:
    """What was asked for in this run, with these overrides on top."""
    arguments = run.started.arguments
    own = [each for each in arguments if not each.startswith("-")]
    replaced = {override_key(each) for each in overrides}
    later = [_from_here(each) for each in overrides]
    # A run's folder may have been moved to another machine, with its project.
    home = Path(run.started.folder) if Path(run.started.folder).is_dir() else Path.cwd()
    if not home.samefile("."):
        print(f"Working in {printable(str(home))}, as that run did.", file=sys.stderr)
    return RunRequest(
        overrides=[*(restorer.fill(each) for each in own if override_key(each) not in replaced), *later],
        cwd=home,
        multirun="-m" in arguments,
        config_dirs=[
            Path(each.removeprefix(_CONFIG_DIR)) for each in arguments if each.startswith(_CONFIG_DIR)
        ],
    )


def _from_here(override: str) -> str:
    key, _, value = override.partition("=")
    return f"{key}={Path(value).absolute()}" if key == "reports.dir" and value[:1] not in "'\"~" else override
