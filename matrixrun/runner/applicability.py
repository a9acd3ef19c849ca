"""Refuses a sibling or a check that can apply to no cell, since it would pass without testing anything."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from matrixrun.cell.driver import driver_traits
from matrixrun.config.conditions import dotted_items
from matrixrun.config.layer import SIBLING_KEYS, keys_overlap
from matrixrun.config.load import LoadedConfig
from matrixrun.config.overrides import Override
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig, WorkloadConfig
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.gates import ACCURACY, REQUEST_TIME_PATTERN
from matrixrun.core.plural import plural
from matrixrun.core.settings import Device
from matrixrun.matrix.baselines import has_value
from matrixrun.matrix.expand import expand, find_origin
from matrixrun.matrix.ids import format_term
from matrixrun.results.checks.settings import COMPARISON_CHECKS

_LOAD_METRIC = re.compile(rf"{REQUEST_TIME_PATTERN}|requests_per_second|error_rate|failed_requests")


class _Use(NamedTuple):
    """One entry of `compare`, `baseline` or `workload.checks` in one case, and why it does not apply."""

    cell: Cell  # One of the cells that have the entry.
    key: str
    problem: str | None = None
    hint: str | None = None


def require_applicable(loaded: LoadedConfig, device: Device, cells: Sequence[Cell]) -> None:
    """Raise ConfigError for an entry that applies to none of the unfiltered cells.

    An entry is accepted if it applies on another device, or without the overrides that narrow the suite.
    """
    uses = list(_find_uses(cells))
    unused = {(use.key, find_origin(loaded, use.cell, use.key)): use for use in uses if use.problem}
    if not unused:
        return
    for source, other_uses in _variants(loaded, device, uses):
        for use in other_uses:
            if not use.problem and any(key == use.key for key, _ in unused):
                unused.pop((use.key, find_origin(source, use.cell, use.key)), None)
        if not unused:
            return
    (_, where), use = next(iter(unused.items()))
    raise ConfigError(where, f"{use.key}: {use.problem}", use.hint)


def without_baseline(cells: Sequence[Cell]) -> list[Cell]:
    """Return the cells whose baseline cell is not among these. Each will be an error."""
    keys = {cell.key for cell in cells}
    return [cell for cell in cells if cell.baseline and cell.baseline not in keys]


def comparison_notices(cells: Sequence[Cell]) -> Iterator[str]:
    """Describe the cells that `compare` or `baseline` cannot judge in this run."""
    if missing := without_baseline(cells):
        yield (
            f"The baseline is not in this run for {plural(len(missing), 'cell')}, such as {missing[0].id},"
            " which is an error. --only keeps the baseline cells, and ~compare drops the comparison."
        )
    if new := [cell for cell in cells if _lacks_sibling(cell)]:
        yield (
            f"baseline finds no sibling for {plural(len(new), 'cell')}, such as {new[0].id}."
            " Only fixed gates apply to those."
        )
    baselines = {cell.baseline for cell in cells}
    alone = [
        cell
        for cell in cells
        if not (cell.baseline or cell.key in baselines)
        if not all(has_value(cell, *entry) for entry in CellConfig(cell.config).compare.items())
    ]
    if alone:
        yield f"compare finds no baseline for {plural(len(alone), 'cell')}, such as {alone[0].id}."


def gate_notices(cells: Sequence[Cell]) -> Iterator[str]:
    """Describe the gates whose metric the workload does not measure, before an engine is loaded for them."""
    unmeasured: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        config = CellConfig(cell.config)
        if config.gates and driver_traits(config.driver).needs_model:
            for metric, limits in config.gates.items():
                if limits is not None and (key := _missing_key(metric, config.workload)):
                    unmeasured[metric, key].append(cell)
    for (metric, key), group in unmeasured.items():
        yield (
            f"{metric} is gated in {plural(len(group), 'cell')} without {key}, such as {group[0].id}."
            " A gated metric that is not measured is an error."
        )


def _missing_key(metric: str, workload: WorkloadConfig) -> str | None:
    if metric == ACCURACY and not workload.is_scored:
        return "workload.score"
    if _LOAD_METRIC.fullmatch(metric) and all(value is None for value in workload.load.values()):
        return "workload.load"
    return None


def _lacks_sibling(cell: Cell) -> bool:
    baseline = cell.gate_baseline
    return isinstance(cell.config.get("baseline"), dict) and not (
        baseline and (baseline.cell or baseline.is_self)
    )


def _variants(
    loaded: LoadedConfig, device: Device, uses: list[_Use]
) -> Iterator[tuple[LoadedConfig, list[_Use]]]:
    """Yield the uses of this run, and then those of the whole suites on each device."""
    yield loaded, uses
    axes = {"case", *(use.key.partition(".")[2] for use in uses if use.key.startswith(SIBLING_KEYS))}
    for block in (block for suite in loaded.suites for block in (suite.block, *suite.cases.values())):
        axes.update(block.axes)
        axes.update(name for row in block.include for name, _ in dotted_items(row.entries("a row")))
    whole = replace(loaded, overrides=tuple(item for item in loaded.overrides if not _narrows(item, axes)))
    for other in get_args(Device):
        if other != device or whole.overrides != loaded.overrides:
            # A suite may be valid only on one device, or only with its overrides.
            with contextlib.suppress(ConfigError):
                yield whole, list(_find_uses(expand(whole, other).cells))


def _narrows(override: Override, axes: set[str]) -> bool:
    """Whether the override deletes something, or replaces the values of an axis or of a compared key."""
    is_deletion = all(node.value in (None, {}) for node in override.values)
    return is_deletion or any(keys_overlap(override.key, axis) for axis in axes)


def _find_uses(cells: Sequence[Cell]) -> Iterator[_Use]:
    by_suite: dict[str, list[Cell]] = defaultdict(list)
    by_axes: dict[tuple[str, str, Any, str], list[Cell]] = defaultdict(list)
    checks: dict[tuple[str, Any, str, str | None], Cell] = {}
    for cell in cells:
        config, case = CellConfig(cell.config), cell.axes.get("case")
        by_suite[cell.suite].append(cell)
        for key in SIBLING_KEYS:
            if (axes := cell.config.get(key)) and type(axes) is dict:
                by_axes[key, cell.suite, case, repr(axes)].append(cell)
        for name, setting in config.workload.checks.items():
            if setting is not None and setting is not False:
                key = f"workload.checks.{name}"
                checks.setdefault((cell.suite, case, key, _check_problem(name, config)), cell)
        if config.workload.score:
            checks.setdefault((cell.suite, case, "workload.score", _score_problem(config)), cell)
    keys = {cell.key for cell in cells} if by_axes else set()
    compared = {
        "compare": {key for cell in cells if cell.baseline in keys for key in (cell.key, cell.baseline)},
        "baseline": {key for cell in cells if cell.sibling for key in (cell.key, cell.sibling)},
    }
    for (key, suite, _, _), group in by_axes.items():
        is_compared = any(cell.key in compared[key] for cell in group)
        uses = [
            _sibling_use(group[0], f"{key}.{name}", value, by_suite[suite])
            for name, value in group[0].config[key].items()
        ]
        if is_compared or any(use.problem for use in uses):
            yield from (use for use in uses if is_compared or use.problem)
        else:
            problem = "no cell has a baseline cell, so nothing would be compared"
            hint = f"add an axis that changes it, under `matrix` or with -m, or drop it with ~{key}"
            yield from (_Use(use.cell, use.key, problem, hint) for use in uses)
    for (_, _, key, check_problem), cell in checks.items():
        yield _Use(cell, key, check_problem)


def _sibling_use(cell: Cell, key: str, value: Any, suite_cells: Sequence[Cell]) -> _Use:
    name = key.partition(".")[2]
    if not any(name in other.axes or other.value(name) is not None for other in suite_cells):
        axes = {axis for other in suite_cells for axis in other.axes}
        return _Use(cell, key, f"no cell has the key {name!r}", spelling_hint(name, axes))
    if not any(has_value(other, name, value) for other in suite_cells):
        problem = f"no cell has the baseline value {format_term(name, value)}"
        return _Use(cell, key, problem, "add that value to the axis, or choose one that it has")
    return _Use(cell, key)


def _score_problem(config: CellConfig) -> str | None:
    if driver_traits(config.driver).needs_model:
        return None
    return f"the driver {config.driver} runs no workload, so there are no answers to score"


def _check_problem(name: str, config: CellConfig) -> str | None:
    if name in COMPARISON_CHECKS:
        return (
            None if config.compare else "it says how answers are compared, but no cell with it has `compare`"
        )
    if driver_traits(config.driver).needs_model:
        return None
    return f"the driver {config.driver} runs no workload, so this check could never fail"
