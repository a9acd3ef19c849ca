"""Decides what runs where, without starting anything."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixrun.cluster.local_machine import LocalMachine, choose_device
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.events import CellSkipped
from matrixrun.core.garbage import gc_paused
from matrixrun.core.machine import Facts, Node
from matrixrun.core.settings import Settings
from matrixrun.matrix.coverage import cover
from matrixrun.matrix.expand import Matrix, find_origin
from matrixrun.matrix.model_sizes import with_model_sizes
from matrixrun.node.environments import environment_key
from matrixrun.node.versions import import_path, import_variables, installed_versions
from matrixrun.results.rule_status import (
    NO_EFFECT_MESSAGE,
    RuleStatus,
    active_workarounds,
    find_skip,
    overruled_rules,
    rule_statuses,
)
from matrixrun.results.run import date_from_timestamp
from matrixrun.runner.engine_arguments import find_mistakes
from matrixrun.runner.engine_groups import EngineGroups
from matrixrun.runner.estimates import Estimator
from matrixrun.runner.request import RunRequest
from matrixrun.runner.shards import select_shard
from matrixrun.runner.turn_groups import with_turns
from matrixrun.scheduler.demand import compute_demand
from matrixrun.scheduler.schedule import Schedule, schedule
from matrixrun.scheduler.unfit import why_unfit
from matrixrun.scheduler.unknowns import Unknowns
from matrixrun.storage.history.records import History


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The cells of a run and their schedule. Each cell is either in `skips` or in the schedule."""

    settings: Settings
    suites: tuple[Suite, ...]
    cells: tuple[Cell, ...]
    nodes: tuple[Node, ...]
    skips: Mapping[str, CellSkipped]
    notes: Mapping[str, Sequence[str]]  # By cell key: the rules that do not apply, or may not.
    notices: tuple[str, ...]  # Sentences about the cells that were left out.
    left_out: int
    schedule: Schedule
    unknowns: tuple[str, ...] = ()  # What is not known about the models.
    warnings: tuple[str, ...] = ()  # Where those unknowns make the run slower.


def plan_request(request: RunRequest) -> RunPlan:
    return make_plan(*expand_locally(request), request.history)


def expand_locally(request: RunRequest) -> tuple[Matrix, Settings, tuple[Node, ...]]:
    """Expand the cells for this machine, or the one that `cluster.*` describes. No cluster is contacted."""
    machine = LocalMachine.detect(request.settings.device)
    return expand_for(request, machine.nodes(request.settings, to_run=False), for_run=False)


@gc_paused()
def expand_for(
    request: RunRequest, nodes: tuple[Node, ...], *, for_run: bool = True
) -> tuple[Matrix, Settings, tuple[Node, ...]]:
    """Expand the cells for these nodes, and apply coverage and sharding."""
    device = choose_device(request.settings, nodes)
    matrix, settings = request.matrix(device), dataclasses.replace(request.settings, device=device)
    matrix = dataclasses.replace(matrix, cwd=request.cwd)
    # A cell that is named always runs, or the rerun command of a shard's cell would run nothing.
    if request.cells:
        settings = dataclasses.replace(settings, coverage=None, shard=None)
    if settings.coverage:
        matrix = cover(matrix, settings.coverage)
    if settings.shard:
        matrix = select_shard(matrix, settings.shard)
    # Sizes are read last, so that every machine makes the same shards, whether it reaches the hub or not.
    matrix = with_model_sizes(matrix, request.cwd, for_run=for_run)
    _require_valid_arguments(request, matrix, settings, nodes)
    return matrix, settings, nodes


@gc_paused()
def make_plan(
    matrix: Matrix,
    settings: Settings,
    nodes: tuple[Node, ...],
    history: History | None = None,
    environ: Mapping[str, str] = os.environ,
) -> RunPlan:
    """Skip the cells that a rule excludes or that do not fit, and schedule the rest."""
    today = date_from_timestamp(time.time())
    estimator = Estimator(history or History(), nodes, settings.repeat, environ)
    known_facts = facts_before_run(settings, matrix.cwd, environ)
    skips, notes, jobs, unknowns = {}, {}, [], Unknowns(matrix.read_errors, nodes)
    engines = EngineGroups(matrix.cwd, nodes, estimator, settings.repeat)
    for cell in matrix.cells:
        key, config = cell.key, CellConfig(cell.config)
        rules = rule_statuses(cell, known_facts(cell), today) if cell.rules else []
        if rules:
            notes[key] = [_describe_status(status) for status in rules if status.state != "active"]
            notes[key] += [f"rule {rule.name} {NO_EFFECT_MESSAGE}" for rule in overruled_rules(cell, rules)]
            if skip := find_skip(cell, rules):
                skips[key] = skip
                continue
            config = CellConfig(cell.config_with(active_workarounds(cell, rules, "unknown")))
        demand = compute_demand(config, nodes)
        if reason := why_unfit(config, demand, nodes, settings.cluster):
            skips[key] = CellSkipped(cell=key, reason=reason)
        else:
            jobs.append(estimator.job(cell, config, demand))
            unknowns.add(config, jobs[-1].demand)
            engines.add(cell, config, jobs[-1], rules)
    jobs = with_turns(engines.apply(jobs), matrix.cells, nodes, settings)
    return RunPlan(
        settings=settings,
        suites=matrix.suites,
        cells=matrix.cells,
        nodes=nodes,
        skips=skips,
        notes=notes,
        notices=(*matrix.notices, *_coverage_gaps(settings, skips)),
        unknowns=tuple(unknowns.notices()),
        warnings=(*unknowns.warnings(), *engines.warnings()),
        left_out=matrix.left_out,
        schedule=schedule(jobs, nodes, settings.cluster),
    )


def with_workarounds(matrix: Matrix, settings: Settings) -> Matrix:
    """Return the matrix with the active workarounds applied to each cell's config."""
    today, known_facts = date_from_timestamp(time.time()), facts_before_run(settings, matrix.cwd)
    cells = []
    for cell in matrix.cells:
        workarounds = active_workarounds(cell, rule_statuses(cell, known_facts(cell), today))
        cells.append(dataclasses.replace(cell, config=cell.config_with(workarounds)))
    return dataclasses.replace(matrix, cells=tuple(cells))


def facts_before_run(
    settings: Settings, cwd: Path, environ: Mapping[str, str] = os.environ
) -> Callable[[Cell], Facts]:
    """Return a function that gives a cell's facts. Only this interpreter's versions are known in advance."""
    find_folders = _import_path_before_run(settings, cwd, environ)

    @functools.cache
    def facts(folders: tuple[str, ...] | None) -> Facts:
        return Facts() if folders is None else Facts(versions=installed_versions(folders))

    return lambda cell: facts(find_folders(cell))


def _import_path_before_run(
    settings: Settings, cwd: Path, environ: Mapping[str, str] = os.environ
) -> Callable[[Cell], tuple[str, ...] | None]:
    """Return a function that gives the folders that a cell imports from, or None if only its node knows."""
    inherited = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)}  # noqa: PTH100
    interpreter_folders = [folder for folder in import_path() if folder not in inherited]

    @functools.cache
    def local_folders(folders: tuple[str, ...]) -> tuple[str, ...]:
        own_folders = [str(cwd / os.path.expanduser(folder)) for folder in folders if folder]  # noqa: PTH111
        return (*own_folders, *interpreter_folders)

    def find_folders(cell: Cell) -> tuple[str, ...] | None:
        config = CellConfig(cell.config)
        moves_site_packages = import_variables(config).keys() - {"PYTHONPATH"}
        if settings.cluster.address or environment_key(cell.config) != "own" or moves_site_packages:
            return None
        python_path = config.env.get("PYTHONPATH", environ.get("PYTHONPATH", ""))
        return local_folders((*config.environment.import_folders, *python_path.split(os.pathsep)))

    return find_folders


def _require_valid_arguments(
    request: RunRequest, matrix: Matrix, settings: Settings, nodes: tuple[Node, ...]
) -> None:
    """Raise ConfigError for a mistake in `engine.*`. A skipped cell may be meant for another vLLM."""
    if not (mistakes := find_mistakes(matrix.cells, _import_path_before_run(settings, matrix.cwd))):
        return
    plan = make_plan(matrix.subset(mistakes), settings, nodes)
    if cell := next((cell for cell in plan.cells if cell.key not in plan.skips), None):
        mistake = mistakes[cell.key]
        raise ConfigError(find_origin(request.loaded, cell, mistake.key), mistake.problem, mistake.hint)


def _coverage_gaps(settings: Settings, skips: Mapping[str, CellSkipped]) -> list[str]:
    unfit = sum(skip.rule is None for skip in skips.values())
    if not (settings.coverage and unfit):
        return []
    return [
        f"{unfit:,} of the cells kept cannot run here, so combinations that only they hold go untested."
        " Use --only or `exclude` to have coverage pick among the others."
    ]


def _describe_status(status: RuleStatus) -> str:
    state = "may apply" if status.state == "unknown" else f"is {status.state}"
    return f"rule {status.rule.name} {state}: {status.why}"
