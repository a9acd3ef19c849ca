"""Reduces a matrix to a covering array: few cells that still hold every pair, or every N, of axis values.

The search chooses among the cells that exist, so it needs no knowledge of `exclude`. It is seeded, starts
from sorted cells and is limited by work instead of time, so it makes the same choice on every machine.
"""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.filters import with_baselines

_MAX_COMBINATIONS = 1_000_000
_LOOKUP_BUDGET = 1_000_000  # No further search starts after this many lookups of a combination.
_MAX_SEARCHES = 50
_MIN_CANDIDATES, _MAX_CANDIDATES = 8, 500  # How many rows are scored to cover one combination.
_CHUNK_SIZE = 2048

_Row = tuple[int, ...]  # A cell's axis values, each replaced by its index on its axis.
_Projection = Callable[[_Row], Any]  # Returns a row's combination of values on some of the axes.


def cover(matrix: Matrix, strength: int) -> Matrix:
    """Keep enough cells that every combination of the values of any `strength` axes is in one of them."""
    setting = "coverage=pairwise" if strength == 2 else f"coverage={strength}"
    groups = defaultdict(list)
    for cell in matrix.cells:
        # A cell that a rule skips tests nothing, so it must not replace one that runs.
        skip_rules = tuple(rule.name for rule in cell.rules if rule.action == "skip")
        groups[cell.suite, cell.axes.get("case"), frozenset(cell.axes), skip_rules].append(cell)
    chosen = [cell for cells in groups.values() for cell in _choose_cells(cells, strength, setting)]
    kept, total = with_baselines(chosen, matrix), len(matrix.cells)
    unit = {1: "value of each axis", 2: "pair of values"}.get(strength, f"combination of {strength} values")
    notice = (
        f"{setting} keeps {len(kept):,} of {total:,} cells and leaves out {total - len(kept):,}."
        f" Every {unit} is still in some cell."
    )
    return matrix.subset(kept, notice)


def _choose_cells(cells: list[Cell], strength: int, where: str) -> list[Cell]:
    """Choose among cells that have the same axes. Those from `include` are always kept."""
    cells = sorted(cells, key=lambda cell: cell.id)
    columns = [_to_indices([repr(cell.axes[name]) for cell in cells]) for name in sorted(cells[0].axes)]
    # Axes with one value are dropped. The longest come first: each of their combinations needs a cell, and
    # those cells can cover the shorter axes as well.
    columns = sorted((column for column in columns if any(column)), key=max, reverse=True)
    if len(columns) <= strength or all(cell.included for cell in cells):
        return cells
    sizes = [max(column) + 1 for column in columns]
    if _count_combinations(sizes, strength) > _MAX_COMBINATIONS:
        problem = f"the axes have more combinations of {strength} than the limit of {_MAX_COMBINATIONS:,}"
        raise ConfigError(where, problem, "lower the strength")
    cells_by_row = dict(zip(zip(*columns, strict=True), cells, strict=True))
    required = [row for row, cell in cells_by_row.items() if cell.included]
    return [cells_by_row[row] for row in _CoverSearch(list(cells_by_row), required, sizes, strength).run()]


def _to_indices(values: Sequence[str]) -> list[int]:
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    return [indices[value] for value in values]


def _count_combinations(sizes: Sequence[int], strength: int) -> int:
    """Return the sum of the products of any `strength` sizes, without listing the products."""
    counts = [1] + [0] * strength  # counts[n] is that sum for n of the sizes seen so far.
    for size in sizes:
        counts = [1, *(count + previous * size for previous, count in itertools.pairwise(counts))]
    return counts[-1]


class _CoverSearch:
    """Runs a greedy set cover several times, on rows in different orders, and keeps the smallest result."""

    def __init__(self, rows: list[_Row], required: list[_Row], sizes: Sequence[int], strength: int) -> None:
        self._random = random.Random(0).random
        self._rows, self._required = self._shuffled(rows), required
        axis_sets = list(itertools.combinations(range(len(sizes)), strength))
        self._projections: list[_Projection] = [itemgetter(*axes) for axes in axis_sets]
        self._to_cover = [
            self._existing_combinations(project, math.prod(sizes[axis] for axis in axes))
            for project, axes in zip(self._projections, axis_sets, strict=True)
        ]
        self._lower_bound = max(map(len, self._to_cover))
        affordable = _LOOKUP_BUDGET // (self._lower_bound * len(axis_sets))
        self._max_candidates = min(max(affordable, _MIN_CANDIDATES), _MAX_CANDIDATES)
        self._lookups = 0

    def run(self) -> list[_Row]:
        best = self._greedy_cover()
        for _ in range(_MAX_SEARCHES):
            if len(best) <= self._lower_bound or self._lookups > _LOOKUP_BUDGET:
                break
            self._rows = self._shuffled(self._rows)
            best = min(best, self._greedy_cover(), key=len)
        return best

    def _shuffled(self, rows: list[_Row]) -> list[_Row]:
        # Python guarantees the same numbers in every version only for `random()`, not for `shuffle`.
        return sorted(rows, key=lambda _: self._random())

    def _existing_combinations(self, project: _Projection, possible: int) -> set[Any]:
        """Return the combinations that the rows have. Stop early once all possible ones were seen."""
        combinations: set[Any] = set()
        for start in range(0, len(self._rows), _CHUNK_SIZE):
            combinations.update(map(project, self._rows[start : start + _CHUNK_SIZE]))
            if len(combinations) == possible:
                break
        return combinations

    def _greedy_cover(self) -> list[_Row]:
        """For each uncovered combination, choose the row that has it and covers the most others."""
        uncovered = [
            (project, combinations - set(map(project, self._required)))
            for project, combinations in zip(self._projections, self._to_cover, strict=True)
        ]

        def gain(row: _Row) -> int:
            return sum([project(row) in combinations for project, combinations in uncovered])

        chosen = []
        for target in uncovered:
            for candidates in self._find_candidates(*target):
                self._lookups += len(candidates) * len(uncovered)
                row = max(candidates, key=gain)
                chosen.append(row)
                for project, combinations in uncovered:
                    combinations.discard(project(row))
        return self._drop_redundant(chosen)

    def _find_candidates(self, project: _Projection, combinations: set[Any]) -> list[list[_Row]]:
        """Return, for each of the combinations, the first rows that have it."""
        candidates: dict[Any, list[_Row]] = defaultdict(list)
        remaining = len(combinations) * self._max_candidates
        for row in self._rows:
            if not remaining:
                break
            self._lookups += 1
            combination = project(row)
            if combination in combinations and len(candidates[combination]) < self._max_candidates:
                candidates[combination].append(row)
                remaining -= 1
        return list(candidates.values())

    def _drop_redundant(self, chosen: list[_Row]) -> list[_Row]:
        """Return the required rows, and each chosen row that covers something that no other row does."""
        counters = [
            (project, Counter(map(project, [*self._required, *chosen]))) for project in self._projections
        ]
        kept = list(self._required)
        for row in chosen:
            if any(counts[project(row)] == 1 for project, counts in counters):
                kept.append(row)
            else:
                for project, counts in counters:
                    counts[project(row)] -= 1
        return kept
