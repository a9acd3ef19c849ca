"""Completes each cell's baseline before the run starts: stored measurements, and the rate of false alarms."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matrixrun.core.baseline import GateBaseline
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.gates import ACCURACY, parse_gates
from matrixrun.matrix.expand import Matrix
from matrixrun.storage.baseline_file import SuiteBaseline, default_path, read_baseline

# How often the statistical tests may fail one healthy cell, and a whole healthy run.
_FALSE_ALARMS_OF_A_TEST = 0.01
_FALSE_ALARMS_OF_A_RUN = 0.05


def false_alarm_rate(tests: int) -> float:
    """Return the rate that each test gets in a run of this many, by Bonferroni's correction."""
    return min(_FALSE_ALARMS_OF_A_TEST, _FALSE_ALARMS_OF_A_RUN / max(tests, 1))


def with_gate_baselines(
    selected: Matrix, whole: Matrix, cwd: Path, find_origin: Callable[[Cell, str], str]
) -> Matrix:
    """Return the selected cells with their baselines. Raise ConfigError for a path that holds none.

    The tests are counted in the whole matrix, so that a shard or a rerun judges a cell as the full run does.
    """
    reader = _StoredBaselines(whole, cwd, find_origin)
    baselines = {
        cell.key: found for cell in whole.cells if (found := cell.gate_baseline or reader.find(cell))
    }
    if not baselines:
        return selected
    rate = false_alarm_rate(
        sum(_count_tests(cell, baselines[cell.key]) for cell in whole.cells if cell.key in baselines)
    )
    cells = tuple(
        replace(cell, gate_baseline=replace(baselines[cell.key], false_alarm_rate=rate))
        if cell.key in baselines
        else cell
        for cell in selected.cells
    )
    return replace(selected, cells=cells, notices=(*selected.notices, *_unrelated_baselines(cells)))


class _StoredBaselines:
    """Finds cells in the files and folders that `baseline` names, and reads each of those once."""

    def __init__(self, matrix: Matrix, cwd: Path, find_origin: Callable[[Cell, str], str]) -> None:
        self._cwd, self._find_origin = cwd, find_origin
        self._has_one_suite = len(matrix.suites) == 1
        paths = {suite.name: default_path(suite.name) for suite in matrix.suites}
        self._defaults = {name: str(path) for name, path in paths.items() if os.path.lexists(cwd / path)}
        self._read: dict[str, dict[str, SuiteBaseline]] = {}

    def find(self, cell: Cell) -> GateBaseline | None:
        source = cell.config.get("baseline") or self._defaults.get(cell.suite)
        if not isinstance(source, str):
            return None
        suites = self._suites(cell, source)
        # With one suite on each side there is no doubt which is meant, even if it was renamed.
        is_only_suite = self._has_one_suite and len(suites) == 1
        cells = next(iter(suites.values())) if is_only_suite else suites.get(cell.suite, {})
        return GateBaseline(source=source, measurements=cells.get(cell.id, ()))

    def _suites(self, cell: Cell, source: str) -> dict[str, SuiteBaseline]:
        if source not in self._read:
            try:
                self._read[source] = read_baseline(self._cwd / os.path.expanduser(source))  # noqa: PTH111
            except ConfigError as error:
                where = self._find_origin(cell, "baseline") if cell.config.get("baseline") else "baseline"
                raise ConfigError(where, f"{source}: {error.problem}", error.hint) from error
        return self._read[source]


def _count_tests(cell: Cell, baseline: GateBaseline) -> int:
    config = CellConfig(cell.config)
    if not (baseline.cell or baseline.measurements):
        return 0
    try:
        gates = parse_gates(config)
    except ConfigError:
        return 0  # Only the selected cells are validated.
    has_own_limit = any(gate.metric == ACCURACY and not gate.has_paired_test for gate in gates)
    timing_limits = sum(len(gate.relative) for gate in gates if gate.is_timing)
    return (config.workload.is_scored and not has_own_limit) + timing_limits


def _unrelated_baselines(cells: Sequence[Cell]) -> Iterator[str]:
    """Name each stored baseline that has none of its cells, which most often means that an axis changed."""
    has_a_cell: dict[str, bool] = {}
    for cell in cells:
        if (baseline := cell.gate_baseline) and not isinstance(cell.config.get("baseline"), dict):
            has_a_cell[baseline.source] = has_a_cell.get(baseline.source) or bool(baseline.measurements)
    for source in (source for source, found in has_a_cell.items() if not found):
        yield f"The baseline {source} has none of these cells, so they are new and only fixed gates apply."
