"""Estimates a cell's duration and memory from its history."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.scheduler.demand import Demand, estimate_seconds, needs_whole_gpus, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.storage.history.records import CellHistory, History

_RECENT_RUNS = 5
_HOST_MEMORY_MARGIN = 1.2
# Smaller peaks are ignored. Sampling misses the peak of a short cell, and they do not affect a schedule.
_MIN_HOST_MEMORY = 2**28
# A job of zero length would not hold its place in a schedule.
_MIN_SECONDS = 0.01


class Estimator:
    """Makes the scheduler's jobs, with durations and memory from the history where it has them."""

    def __init__(
        self, history: History, nodes: Sequence[Node], repeat: int, environ: Mapping[str, str]
    ) -> None:
        self._cells, self._nodes, self._repeat = history.cells, nodes, repeat
        self._fingerprints = Fingerprints(environ)

    def job(self, cell: Cell, config: CellConfig, demand: Demand) -> Job:
        """Return the cell's job. `config` includes its workarounds, and `demand` must fit a node."""
        past = self._fingerprints.find(cell, self._cells) if self._cells else None
        if past is None:
            return Job(cell.key, demand, estimate_seconds(config) * self._repeat)
        seconds = _median_seconds(past) or estimate_seconds(config)
        measured = self._measured_demand(past, config, demand)
        return Job(cell.key, measured, seconds * self._repeat, urgent=past.outcomes[-1].red)

    def has_history(self, cell: Cell) -> bool:
        return bool(self._cells) and self._fingerprints.find(cell, self._cells) is not None

    def _measured_demand(self, past: CellHistory, config: CellConfig, demand: Demand) -> Demand:
        """Fill in the memory that the suite does not state, unless the cell would then no longer fit."""
        if demand.other_roles:  # The history has one peak for the cell, and none for each role.
            return demand
        measured = demand
        peak = max(outcome.peak_memory or 0 for outcome in past.outcomes[-_RECENT_RUNS:])
        if config.resources.memory is None and peak >= _MIN_HOST_MEMORY:
            largest = max(node.memory for node in self._nodes)
            measured = replace(measured, memory=min(_round_up(peak * _HOST_MEMORY_MARGIN), largest))
        may_share = config.resources.gpu_memory == "auto" and not needs_whole_gpus(config)
        if may_share and demand.gpus and past.gpu_budget:
            measured = replace(measured, gpu_memory=past.gpu_budget, min_card=0)
        return demand if why_no_room(measured, self._nodes) else measured


def _median_seconds(past: CellHistory) -> float | None:
    """Return the median of the recent durations. Passes are preferred, because most failures end early."""
    timed = [outcome for outcome in past.outcomes if outcome.seconds is not None]
    passed = [outcome for outcome in timed if outcome.verdict in ("passed", "flaky", "xpassed")]
    recent = [outcome.seconds or 0.0 for outcome in (passed or timed)[-_RECENT_RUNS:]]
    return max(round(median(recent), 3), _MIN_SECONDS) if recent else None


def _round_up(size: float) -> int:
    """Round up to one of four steps between powers of two, so that similar cells get equal demands."""
    step = 1 << (int(math.log2(size)) - 2)
    return math.ceil(size / step) * step
