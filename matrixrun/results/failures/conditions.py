"""Finds the simplest condition on the axes that separates one set of cells from another.

A set of cells is an integer with one bit for each cell, so testing a condition on 10,000 cells is one `&`.
"""

import bisect
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matrixrun.core.cell import Cell
from matrixrun.matrix.ids import format_term

When = tuple[Mapping[str, Any], ...]

# Beyond these limits, a condition would list the failures instead of explaining them.
_MAX_LISTED_VALUES = 4
_MAX_CLAUSES = 3
_MAX_SEARCH_SIZE = 3
_MAX_SEARCH_KEYS = 16
_PATTERN_SYNTAX = re.compile(r"[*?\[]|^\s*(?:[<>=≥≤≠]|[!~]=|[“”‘’][<>!=])")


@dataclass(frozen=True)
class Predicate:
    """A condition on one key."""

    key: str
    expected: Any  # The value in a rule's `when`.
    text: str  # The readable form, such as "parallel.tp>=2".
    cells: int  # The set of cells that match.


Clause = tuple[Predicate, ...]  # Matches if all of its predicates do.


@dataclass(frozen=True)
class Condition:
    """Matches a cell if any of its clauses does."""

    clauses: tuple[Clause, ...]
    cells: int
    alternative: Clause = ()  # Another clause that is equally short and fits equally well.

    @property
    def when(self) -> When:
        return tuple(
            {predicate.key: predicate.expected for predicate in clause} for clause in self.clauses if clause
        )

    def __str__(self) -> str:
        return ", or when ".join(map(clause_text, self.clauses))


def clause_text(clause: Clause) -> str:
    return " and ".join(predicate.text for predicate in clause)


class AxisIndex:
    """An index of cells by their axis values. Build it once, then query it for any number of sets."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._positions = {cell.key: position for position, cell in enumerate(cells)}
        self._all = (1 << len(cells)) - 1
        axes = ((axis, cell.value(axis)) for cell in cells for axis in cell.axes)
        keys = dict.fromkeys(key for axis, value in axes for key in _condition_keys(axis, value))
        if len({cell.suite for cell in cells}) > 1:
            keys["suite"] = None
        self._columns = [_Column(key, cells) for key in keys]

    def to_bitset(self, cells: Iterable[Cell]) -> int:
        return sum(1 << self._positions[cell.key] for cell in cells)

    def find_condition(self, inside: Sequence[Cell], outside: int) -> Condition:
        """Find a condition that matches all of `inside`, and none of `outside` if a short one can."""
        positions = [self._positions[cell.key] for cell in inside]
        predicates = self._predicates(positions)
        if not outside:
            # There are no cells to contrast with, so use every value that these cells share.
            shared = [column.shared_value(positions) for column in self._columns]
            return self._condition([tuple(filter(None, shared))])
        tightest = self._matching(predicates)
        if tightest & outside and (clauses := self._cover(positions, outside)):
            return self._condition(clauses)
        best, *alternatives = itertools.islice(self._shortest_clauses(predicates, outside & ~tightest), 2)
        return Condition((best,), self._matching(best), alternatives[0] if alternatives else ())

    def _predicates(self, positions: Sequence[int]) -> Clause:
        """Return the narrowest predicate on each key that covers these cells, with lists of values last."""
        found = filter(None, (column.covering(positions) for column in self._columns))
        return tuple(sorted(found, key=lambda predicate: isinstance(predicate.expected, list)))

    def _matching(self, clause: Iterable[Predicate]) -> int:
        return functools.reduce(operator.and_, (predicate.cells for predicate in clause), self._all)

    def _condition(self, clauses: Sequence[Clause]) -> Condition:
        return Condition(tuple(clauses), functools.reduce(operator.or_, map(self._matching, clauses)))

    def _shortest_clauses(self, predicates: Clause, outside: int) -> Iterator[Clause]:
        """Yield the smallest subsets of the predicates that exclude `outside`. The full set must do so."""
        useful = [predicate for predicate in predicates if outside & ~predicate.cells]
        for size in range(_MAX_SEARCH_SIZE + 1):
            candidates = itertools.combinations(useful[:_MAX_SEARCH_KEYS], size)
            if found := [clause for clause in candidates if not self._matching(clause) & outside]:
                yield from found
                return
        # No small subset works, so drop redundant predicates one at a time.
        for predicate in useful[::-1]:
            if not self._matching(rest := [other for other in useful if other is not predicate]) & outside:
                useful = rest
        yield tuple(useful)

    def _cover(self, positions: Sequence[int], outside: int) -> list[Clause]:
        """Cover the cells greedily with a few clauses that exclude `outside`. Return [] if that fails."""
        clauses: list[Clause] = []
        uncovered = list(positions)
        while uncovered and len(clauses) < _MAX_CLAUSES:
            exact = self._predicates(uncovered[:1])
            if self._matching(exact) & outside:
                return []
            target = sum(1 << position for position in uncovered)
            candidates = self._shortest_clauses(exact, outside)
            clause = max(candidates, key=lambda candidate: (self._matching(candidate) & target).bit_count())
            clauses.append(self._widen(clause, uncovered, outside))
            matched = self._matching(clauses[-1])
            uncovered = [position for position in uncovered if not matched >> position & 1]
        return [] if uncovered else clauses

    def _widen(self, clause: Clause, positions: Sequence[int], outside: int) -> Clause:
        """Widen each predicate to cover more of these cells, while still excluding `outside`."""
        predicates = {predicate.key: predicate for predicate in clause}
        for column in (column for column in self._columns if column.key in predicates):
            others = self._matching(predicate for key, predicate in predicates.items() if key != column.key)
            reachable = (position for position in positions if others >> position & 1)
            safe = [position for position in reachable if not column.same_value(position) & others & outside]
            if (wider := column.covering(safe)) and not wider.cells & others & outside:
                predicates[column.key] = wider
        return tuple(predicates.values())


class _Column:
    """The cells by their value for one key. A value's repr is its label, as some are unhashable."""

    def __init__(self, key: str, cells: Sequence[Cell]) -> None:
        self.key = key
        self._values: dict[str, Any] = {}
        self._cells: dict[str, int] = {}
        self._labels = []
        for position, cell in enumerate(cells):
            value = cell.value(key)
            if isinstance(value, Mapping) and key == "parallel.replicas":
                value = value["max"]
            elif isinstance(value, Mapping) and "." not in key:
                value = None
            self._labels.append(label := repr(value))
            self._values[label] = value
            self._cells[label] = self._cells.get(label, 0) | 1 << position
        numbers = sorted((value, label) for label, value in self._values.items() if _is_number(value))
        self._numbers = [value for value, _ in numbers]
        # Entry n is the set of the cells that have one of the n smallest numbers.
        cell_sets = (self._cells[label] for _, label in numbers)
        self._prefix_sets = [0, *itertools.accumulate(cell_sets, operator.or_)]

    def same_value(self, position: int) -> int:
        return self._cells[self._labels[position]]

    def shared_value(self, positions: Sequence[int]) -> Predicate | None:
        labels = {self._labels[position] for position in positions}
        return self._list_predicate(list(labels)) if len(labels) == 1 else None

    def covering(self, positions: Sequence[int]) -> Predicate | None:
        """Return a short predicate that matches exactly these cells' values, if there is one."""
        labels = list(dict.fromkeys(self._labels[position] for position in positions))
        if not 0 < len(labels) < len(self._values):
            return None
        values = [self._values[label] for label in labels]
        return self._range_predicate(values) or self._list_predicate(labels)

    def _range_predicate(self, values: list[Any]) -> Predicate | None:
        if not all(map(_is_number, values)):
            return None
        low, high = min(values), max(values)
        first, end = bisect.bisect_left(self._numbers, low), bisect.bisect_right(self._numbers, high)
        bounds = [f">={low}"] * (first > 0) + [f"<={high}"] * (end < len(self._numbers))
        # The values must be consecutive. A single value is a range only if it is the largest, as in tp>=2.
        if end - first != len(values) or not bounds or (low == high and bounds != [f">={low}"]):
            return None
        text = " and ".join(self.key + bound for bound in bounds)
        return Predicate(self.key, ",".join(bounds), text, self._prefix_sets[end] & ~self._prefix_sets[first])

    def _list_predicate(self, labels: list[str]) -> Predicate | None:
        values = [self._values[label] for label in labels]
        if len(values) > _MAX_LISTED_VALUES or not all(map(_fits_in_rule, values)):
            return None
        cells = sum(self._cells[label] for label in labels)
        if len(values) == 1:
            return Predicate(self.key, _escape_pattern(values[0]), format_term(self.key, values[0]), cells)
        choices = " or ".join(format_term(self.key, value).removeprefix(f"{self.key}=") for value in values)
        return Predicate(self.key, list(map(_escape_pattern, values)), f"{self.key} is {choices}", cells)


def _condition_keys(axis: str, value: Any) -> Iterator[str]:
    """Yield the keys under which `when` can match this axis. A mapping is matched key by key."""
    if isinstance(value, Mapping) and axis != "parallel.replicas" and "." in axis:
        for name, inner in value.items():
            yield from _condition_keys(f"{axis}.{name}", inner)
    elif axis != "command" and not axis.startswith("known_issues."):
        yield axis


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _fits_in_rule(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_fits_in_rule(item) and _escape_pattern(item) == item for item in value)
    if isinstance(value, str):
        return 0 < len(value) <= 300 and not re.search("[\0\ud800-\udfff]", value)
    return value is None or isinstance(value, bool) or _is_number(value)


def _escape_pattern(value: Any) -> Any:
    """Escape text that `when` would read as a comparison or a glob, so that it matches only itself."""
    if isinstance(value, str) and _PATTERN_SYNTAX.search(value):
        return re.sub(r"[*?\[<>=≥≤≠“”‘’]", r"[\g<0>]", value)
    return value
