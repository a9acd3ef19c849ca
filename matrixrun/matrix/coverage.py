"""Picks few cells that still hold every combination of the values of any two axes, or of any N.

It picks among the cells that exist, so it needs no knowledge of `exclude`. The search is seeded and
bounded by work, and starts from sorted cells, so the same cells give the same choice on any machine.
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

MAX_COMBINATIONS = 1_000_000
_LOOKUPS = 1_000_000
_MAX_SEARCHES = 50
_CANDIDATES = range(8, 500)
_CHUNK = 2048

_Row = tuple[int, ...]


def cover(matrix: Matrix, strength: int) -> Matrix:
    name = "pairwise" if strength == 2 else str(strength)
    grids = defaultdict(list)
    for cell in matrix.cells:
        # A cell that a rule skips tests nothing, so it must not stand in for one that runs.
        skips = tuple(rule.name for rule in cell.rules if rule.action == "skip")
        grids[cell.suite, cell.axes.get("case"), frozenset(cell.axes), skips].append(cell)
    picked = [cell for cells in grids.values() for cell in _pick(cells, strength, f"coverage={name}")]
    kept, whole = with_baselines(picked, matrix), len(matrix.cells)
    what = {1: "value of each axis", 2: "pair of values"}.get(strength, f"combination of {strength} values")
    remark = (
        f"coverage={name} keeps {len(kept):,} of {whole:,} cells and leaves out {whole - len(kept):,}."
        f" Every {what} is still in some cell."
    )
    return matrix.subset(kept, remark)


def _pick(cells: list[Cell], strength: int, where: str) -> list[Cell]:
    cells = sorted(cells, key=lambda cell: cell.id)
    columns = [_numbered([repr(cell.axes[name]) for cell in cells]) for name in sorted(cells[0].axes)]
    # The longest axes come first: their combinations each need a cell, which the others can fill.
    columns = sorted((column for column in columns if any(column)), key=max, reverse=True)
    if len(columns) <= strength or all(cell.included for cell in cells):
        return cells
    sizes = [max(column) + 1 for column in columns]
    if _combinations(sizes, strength) > MAX_COMBINATIONS:
        problem = f"the axes have more combinations of {strength} than the limit of {MAX_COMBINATIONS:,}"
        raise ConfigError(where, problem, "lower the strength")
    rows = dict(zip(zip(*columns, strict=True), cells, strict=True))
    forced = [row for row, cell in rows.items() if cell.included]
    return [rows[row] for row in _Search(list(rows), forced, sizes, strength).best()]


def _numbered(values: Sequence[str]) -> list[int]:
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return list(map(numbers.__getitem__, values))


def _combinations(sizes: Sequence[int], strength: int) -> int:
    """The sum of the products of any `strength` sizes, without listing them."""
    counts = [1] + [0] * strength
    for size in sizes:
        counts = [1, *(count + fewer * size for fewer, count in itertools.pairwise(counts))]
    return counts[-1]


class _Search:
    """A row is a cell's values as numbers, and a view takes the values of some axes from a row."""

    def __init__(self, rows: list[_Row], forced: list[_Row], sizes: Sequence[int], strength: int) -> None:
        self._random = random.Random(0).random
        self._rows, self._forced = self._shuffled(rows), forced
        choices = list(itertools.combinations(range(len(sizes)), strength))
        self._views: list[Callable[[_Row], Any]] = [itemgetter(*axes) for axes in choices]
        self._wanted = [
            self._present(view, math.prod(sizes[axis] for axis in axes))
            for view, axes in zip(self._views, choices, strict=True)
        ]
        self._least = max(map(len, self._wanted))
        affordable = _LOOKUPS // (self._least * len(choices))
        self._candidates = min(max(affordable, _CANDIDATES.start), _CANDIDATES.stop)
        self._lookups = 0

    def best(self) -> list[_Row]:
        best = self._greedy()
        for _ in range(_MAX_SEARCHES):
            if len(best) <= self._least or self._lookups > _LOOKUPS:
                break
            self._rows = self._shuffled(self._rows)
            best = min(best, self._greedy(), key=len)
        return best

    def _shuffled(self, rows: list[_Row]) -> list[_Row]:
        # Python promises the same numbers in every version only for `random()`, not for `shuffle`.
        return sorted(rows, key=lambda _: self._random())

    def _present(self, view: Callable[[_Row], Any], most: int) -> set[Any]:
        found: set[Any] = set()
        for start in range(0, len(self._rows), _CHUNK):
            found.update(map(view, self._rows[start : start + _CHUNK]))
            if len(found) == most:
                break
        return found

    def _greedy(self) -> list[_Row]:
        """For each combination that is missing, the row with it that brings most other missing ones."""
        missing = [
            (view, wanted - set(map(view, self._forced)))
            for view, wanted in zip(self._views, self._wanted, strict=True)
        ]
        picked = []
        for view, own in missing:
            for rows in self._holders(view, own):
                self._lookups += len(rows) * len(missing)
                picked.append(max(rows, key=lambda row: sum([each(row) in left for each, left in missing])))
                for each, left in missing:
                    left.discard(each(picked[-1]))
        return self._needed(picked)

    def _holders(self, view: Callable[[_Row], Any], combinations: set[Any]) -> list[list[_Row]]:
        holders: dict[Any, list[_Row]] = defaultdict(list)
        room = len(combinations) * self._candidates
        for row in self._rows:
            if not room:
                break
            self._lookups += 1
            if (found := view(row)) in combinations and len(holders[found]) < self._candidates:
                holders[found].append(row)
                room -= 1
        return list(holders.values())

    def _needed(self, picked: list[_Row]) -> list[_Row]:
        """Later rows may have made an earlier one needless."""
        counts = [(view, Counter(map(view, [*self._forced, *picked]))) for view in self._views]
        needed = list(self._forced)
        for row in picked:
            if any(count[view(row)] == 1 for view, count in counts):
                needed.append(row)
            else:
                for view, count in counts:
                    count[view(row)] -= 1
        return needed
