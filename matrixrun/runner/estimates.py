"""What a cell's history says of its next run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from matrixrun.core.cell import Cell, Config
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.scheduler.demand import Demand, estimate_seconds, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.storage.history.records import CellHistory, History

_RECENT = 5
_HOST_MARGIN = 1.2
# Sampling misses the peak of small, short cells, and they decide no schedule.
_MIN_HOST = 2**28
# A job of no length would never hold its place in a schedule.
_MIN_SECONDS = 0.01


class Estimator:
    def __init__(
        self, history: History, nodes: Sequence[Node], repeat: int, environ: Mapping[str, str]
    ) -> None:
        self._cells, self._nodes, self._repeat = history.cells, nodes, repeat
        self._fingerprints = Fingerprints(environ)

    def job(self, cell: Cell, config: Config, demand: Demand) -> Job:
        """`config` is the cell's under its workarounds, and `demand`, which fits, is what that asks for."""
        known = self._fingerprints.find(cell, self._cells) if self._cells else None
        if known is None:
            return Job(cell.key, demand, estimate_seconds(CellConfig(config)) * self._repeat)
        seconds = _expected_seconds(known) or estimate_seconds(CellConfig(config))
        learned = self._demand(known, config, demand)
        return Job(cell.key, learned, seconds * self._repeat, urgent=known.outcomes[-1].red)

    def _demand(self, cell: CellHistory, config: Config, demand: Demand) -> Demand:
        """What a suite states stands, and history never turns a cell that fits into one that is skipped."""
        resources, learned = config["resources"], demand
        peak = max(each.peak_memory or 0 for each in cell.outcomes[-_RECENT:])
        if resources["memory"] is None and peak >= _MIN_HOST:
            most = max(node.memory for node in self._nodes)
            learned = replace(learned, memory=min(_rounded_up(peak * _HOST_MARGIN), most))
        if resources["gpu_memory"] == "auto" and demand.gpus and cell.gpu_budget:
            learned = replace(learned, gpu_memory=cell.gpu_budget, min_card=0)
        return demand if why_no_room(learned, self._nodes) else learned


def _expected_seconds(cell: CellHistory) -> float | None:
    """Of its last passes, if it has any: a failure mostly comes early, and says little of the whole."""
    timed = [each for each in cell.outcomes if each.seconds is not None]
    whole = [each for each in timed if each.verdict in ("passed", "flaky", "xpassed")]
    recent = [each.seconds or 0.0 for each in (whole or timed)[-_RECENT:]]
    return max(round(median(recent), 3), _MIN_SECONDS) if recent else None


def _rounded_up(count: float) -> int:
    """To one of four steps between powers of two, so that noise does not make every cell's demand its own."""
    step = 1 << int(math.log2(count)) - 2
    return math.ceil(count / step) * step
