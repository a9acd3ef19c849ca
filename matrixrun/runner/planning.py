"""Decides what runs where, without starting anything."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from matrixrun.cluster.local_machine import LocalMachine, choose_device
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.config import CellConfig
from matrixrun.core.events import CellSkipped
from matrixrun.core.machine import Facts, Node
from matrixrun.core.settings import Settings
from matrixrun.matrix.coverage import cover
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.model_sizes import with_model_sizes
from matrixrun.node.environments import environment_key
from matrixrun.node.versions import installed_versions
from matrixrun.results.rule_status import (
    NO_EFFECT_MESSAGE,
    RuleStatus,
    active_workarounds,
    find_skip,
    overruled_rules,
    rule_statuses,
)
from matrixrun.results.run import date_from_timestamp
from matrixrun.runner.estimates import Estimator
from matrixrun.runner.request import RunRequest
from matrixrun.runner.shards import select_shard
from matrixrun.scheduler.demand import compute_demand, why_unfit
from matrixrun.scheduler.schedule import Schedule, schedule
from matrixrun.scheduler.unknowns import Unknowns
from matrixrun.storage.history.records import History


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """Each cell is either in `skips` or in the schedule. `notes` say which rules do not apply, or may not.

    `remarks` are sentences on the cells that are not in it. `unknowns` say what is not known of
    the models, and `warnings` where that makes the run slower.
    """

    settings: Settings
    suites: tuple[Suite, ...]
    cells: tuple[Cell, ...]
    nodes: tuple[Node, ...]
    skips: Mapping[str, CellSkipped]
    notes: Mapping[str, Sequence[str]]
    remarks: tuple[str, ...]
    left_out: int
    schedule: Schedule
    unknowns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def plan_request(selection: RunRequest) -> RunPlan:
    return make_plan(*expand_locally(selection), selection.history)


def expand_locally(selection: RunRequest) -> tuple[Matrix, Settings, tuple[Node, ...]]:
    """For this machine, or the one that `cluster.*` describes. A cluster's address is not asked."""
    return expand_for(selection, LocalMachine.detect().nodes(selection.settings, to_run=False), for_run=False)


def expand_for(
    selection: RunRequest, nodes: tuple[Node, ...], *, for_run: bool = True
) -> tuple[Matrix, Settings, tuple[Node, ...]]:
    device = choose_device(selection.settings, nodes)
    matrix, settings = selection.matrix(device), dataclasses.replace(selection.settings, device=device)
    # A cell that is named always runs, or the rerun command of a shard's cell would run nothing.
    if selection.cells:
        settings = dataclasses.replace(settings, coverage=None, shard=None)
    if settings.coverage:
        matrix = cover(matrix, settings.coverage)
    if settings.shard:
        matrix = select_shard(matrix, settings.shard)
    # Sizes are read last, so that every machine makes the same shards, whether it reaches the hub or not.
    return with_model_sizes(matrix, selection.cwd, for_run=for_run), settings, nodes


def make_plan(
    matrix: Matrix,
    settings: Settings,
    nodes: tuple[Node, ...],
    history: History | None = None,
    environ: Mapping[str, str] = os.environ,
) -> RunPlan:
    today, forecast = (
        date_from_timestamp(time.time()),
        Estimator(history or History(), nodes, settings.repeat, environ),
    )
    facts_of = facts_before_run(settings)
    skips, notes, jobs, unknowns = {}, {}, [], Unknowns(matrix.unread, nodes)
    for cell in matrix.cells:
        key, config = cell.key, cell.config
        if cell.rules:
            rules = rule_statuses(cell, facts_of(cell), today)
            notes[key] = [_note(each) for each in rules if each.state != "active"]
            notes[key] += [f"rule {rule.name} {NO_EFFECT_MESSAGE}" for rule in overruled_rules(cell, rules)]
            if skip := find_skip(cell, rules):
                skips[key] = skip
                continue
            config = cell.config_with(active_workarounds(cell, rules, "unknown"))
        demand = compute_demand(CellConfig(config), nodes)
        if reason := why_unfit(CellConfig(config), demand, nodes, settings.cluster):
            skips[key] = CellSkipped(cell=key, reason=reason)
        else:
            jobs.append(forecast.job(cell, config, demand))
            unknowns.add(CellConfig(config), jobs[-1].demand)
    return RunPlan(
        settings=settings,
        suites=matrix.suites,
        cells=matrix.cells,
        nodes=nodes,
        skips=skips,
        notes=notes,
        remarks=(*matrix.remarks, *_gaps(settings, skips)),
        unknowns=tuple(unknowns.remarks()),
        warnings=tuple(unknowns.warnings()),
        left_out=matrix.left_out,
        schedule=schedule(jobs, nodes, settings.cluster),
    )


def with_workarounds(matrix: Matrix, settings: Settings) -> Matrix:
    """Each cell with the config that it would run with here."""
    today, facts_of = date_from_timestamp(time.time()), facts_before_run(settings)
    applied = (active_workarounds(cell, rule_statuses(cell, facts_of(cell), today)) for cell in matrix.cells)
    cells = [
        dataclasses.replace(cell, config=cell.config_with(names))
        for cell, names in zip(matrix.cells, applied, strict=True)
    ]
    return dataclasses.replace(matrix, cells=tuple(cells))


def facts_before_run(settings: Settings) -> Callable[[Cell], Facts]:
    """Versions are known before the run only for this interpreter, on this machine."""
    here = Facts() if settings.cluster.address else Facts(versions=installed_versions())
    return lambda cell: here if environment_key(cell.config) == "own" else Facts()


def _gaps(settings: Settings, skips: Mapping[str, CellSkipped]) -> list[str]:
    unfit = sum(skip.rule is None for skip in skips.values())
    if not (settings.coverage and unfit):
        return []
    return [
        f"{unfit:,} of the cells kept cannot run here, so combinations that only they hold go untested."
        " Use --only or `exclude` to have coverage pick among the others."
    ]


def _note(standing: RuleStatus) -> str:
    state = "may apply" if standing.state == "unknown" else f"is {standing.state}"
    return f"rule {standing.rule.name} {state}: {standing.why}"
