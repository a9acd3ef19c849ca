"""Marks the jobs that must take turns, because a gate compares their timings."""

from collections.abc import Sequence
from dataclasses import replace

from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.gates import parse_gates
from matrixrun.core.machine import Node
from matrixrun.core.settings import Settings
from matrixrun.matrix.baselines import connected_groups
from matrixrun.results.gates.timing import MIN_ROUNDS
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.parts import why_unplaceable
from matrixrun.scheduler.turns import combined_demand


def with_turns(
    jobs: list[Job], cells: Sequence[Cell], nodes: Sequence[Node], settings: Settings
) -> list[Job]:
    """Return the jobs, with each sibling and the cells that are timed against it in one group.

    The cells that share an engine with one of those join its group.
    """
    links = {cell.key: [cell.sibling] for cell in cells if cell.sibling and _compares_timings(cell)}
    if not links:
        return jobs
    by_key = {job.key: job for job in jobs}
    timed = {*links, *(sibling for siblings in links.values() for sibling in siblings)}
    first_on_engine: dict[str, str] = {}
    for job in jobs:
        if job.engine:
            links.setdefault(job.key, []).append(first_on_engine.setdefault(job.engine, job.key))
    for keys in connected_groups({key: links.get(key, []) for key in by_key}):
        if timed.isdisjoint(keys):
            continue
        members = [replace(by_key[key], demand=by_key[key].demand.with_whole_gpus()) for key in keys]
        combined = combined_demand([job.demand for job in members])
        types = {tuple(role.gpu_type for role in job.demand.roles) for job in members}
        # If no node suits them all, they run apart, and the gate reports that it got no pairs.
        if len(members) == 1 or len(types) > 1 or why_unplaceable(combined, nodes, settings.cluster):
            continue
        for job in members:
            by_key[job.key] = replace(
                job,
                estimate=job.estimate * (max(MIN_ROUNDS / settings.repeat, 1) if job.key in timed else 1),
                turns=f"turns of {min(keys)}",
            )
    return list(by_key.values())


def _compares_timings(cell: Cell) -> bool:
    return any(gate.is_timing and gate.relative for gate in parse_gates(CellConfig(cell.config)))
