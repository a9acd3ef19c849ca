"""Reports how much time sharing GPUs would save, for a plan and for a finished run."""

from collections.abc import Sequence
from typing import Any

from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.report.describe import total_seconds
from matrixrun.report.text import format_duration
from matrixrun.results.run import Run
from matrixrun.scheduler.demand import compute_demand, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.schedule import Schedule
from matrixrun.scheduler.sharing import KEY, VALUE, Saving, estimate_saving, takes_whole_gpus


def estimate_plan_saving(
    cells: Sequence[Cell], schedule: Schedule, nodes: Sequence[Node], cluster: ClusterSettings
) -> Saving | None:
    jobs = [(job, CellConfig(cell.config)) for cell in cells if (job := schedule.jobs.get(cell.key))]
    return estimate_saving(jobs, nodes, cluster, schedule.makespan)


def estimate_run_saving(run: Run) -> Saving | None:
    """Estimate the saving from the cells' measured durations."""
    if not any(takes_whole_gpus(CellConfig(record.cell.config)) for record in run.records.values()):
        return None
    nodes, jobs = run.started.nodes, []
    for record in run.records.values():
        if seconds := total_seconds(record):
            config = CellConfig(record.cell.config_with(record.attempts[-1].workarounds))
            demand = compute_demand(config, nodes)
            # A cell may have run on a node that joined after the start.
            if why_no_room(demand, nodes) is None:
                jobs.append((Job(record.cell.key, demand, seconds), config))
    return estimate_saving(jobs, nodes, run.started.settings.cluster)


def saving_text(saving: Saving) -> str:
    before, after = format_duration(saving.makespan), format_duration(saving.shared_makespan)
    return f"Sharing GPUs could cut the cells' time from {before} to as little as {after}: set {KEY}={VALUE}"


def saving_json(saving: Saving) -> dict[str, Any]:
    return {
        "set": {KEY: VALUE},
        "cells": saving.cells,
        "makespan": saving.shared_makespan,
        "saved": saving.makespan - saving.shared_makespan,
    }
