"""The simplest condition on the axes that tells one set of cells from another.

A set of cells is an integer with a bit for each, so trying a condition on 10,000 cells is one `&`.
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
from matrixrun.matrix.ids import term

When = tuple[Mapping[str, Any], ...]

# A longer condition lists the failures rather than explaining them.
_MOST_LISTED = 4
_MOST_CLAUSES = 3
_SEARCHED_SIZE = 3
_SEARCHED_KEYS = 16
_READ_AS_PATTERN = re.compile(r"[*?\[]|^\s*(?:[<>=≥≤≠]|[!~]=|[“”‘’][<>!=])")


@dataclass(frozen=True)
class Test:
    """One key's part of a condition: as `when` takes it, as people read it, and the cells that it takes."""

    key: str
    expected: Any
    text: str
    cells: int


Clause = tuple[Test, ...]


@dataclass(frozen=True)
class Condition:
    """Any of `clauses`, each all of its tests. `rival` is another clause that is as short and as true."""

    clauses: tuple[Clause, ...]
    cells: int
    rival: Clause = ()

    @property
    def when(self) -> When:
        return tuple({test.key: test.expected for test in clause} for clause in self.clauses if clause)

    def __str__(self) -> str:
        return ", or when ".join(map(clause_text, self.clauses))


def clause_text(clause: Clause) -> str:
    return " and ".join(test.text for test in clause)


class Table:
    """Some cells by their axes. Build it once, and ask it about any number of sets."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._places = {cell.key: place for place, cell in enumerate(cells)}
        self._all = (1 << len(cells)) - 1
        keys = {key: None for cell in cells for axis in cell.axes for key in _keys_of(axis, cell.value(axis))}
        if len({cell.suite for cell in cells}) > 1:
            keys["suite"] = None
        self._columns = [_Column(key, cells) for key in keys]

    def set_of(self, cells: Iterable[Cell]) -> int:
        return sum(1 << self._places[cell.key] for cell in cells)

    def separate(self, inside: Sequence[Cell], outside: int) -> Condition:
        """It takes all of `inside`, and none of `outside` if any short condition can."""
        places = [self._places[cell.key] for cell in inside]
        tests = self._tests(places)
        if not outside:
            # Nothing says which axes matter, so it claims no more than what these cells share.
            shared = [column.only(places) for column in self._columns]
            return self._condition([tuple(filter(None, shared))])
        hull = self._taken(tests)
        if hull & outside and (clauses := self._cover(places, outside)):
            return self._condition(clauses)
        best, *rivals = itertools.islice(self._shortest(tests, outside & ~hull), 2)
        return Condition((best,), self._taken(best), rivals[0] if rivals else ())

    def _tests(self, places: Sequence[int]) -> Clause:
        found = filter(None, (column.around(places) for column in self._columns))
        return tuple(sorted(found, key=lambda test: isinstance(test.expected, list)))

    def _taken(self, clause: Iterable[Test]) -> int:
        return functools.reduce(operator.and_, (test.cells for test in clause), self._all)

    def _condition(self, clauses: Sequence[Clause]) -> Condition:
        return Condition(tuple(clauses), functools.reduce(operator.or_, map(self._taken, clauses)))

    def _shortest(self, tests: Clause, outside: int) -> Iterator[Clause]:
        """The smallest sets of tests that keep `outside` out, which all of them together do."""
        useful = [test for test in tests if outside & ~test.cells]
        for size in range(_SEARCHED_SIZE + 1):
            tried = itertools.combinations(useful[:_SEARCHED_KEYS], size)
            if found := [clause for clause in tried if not self._taken(clause) & outside]:
                yield from found
                return
        for test in useful[::-1]:
            if not self._taken(rest := [each for each in useful if each is not test]) & outside:
                useful = rest
        yield tuple(useful)

    def _cover(self, places: Sequence[int], outside: int) -> list[Clause]:
        """A few clauses, each grown from one cell for as long as it takes in none of `outside`."""
        clauses: list[Clause] = []
        left = list(places)
        while left and len(clauses) < _MOST_CLAUSES:
            point = self._tests(left[:1])
            if self._taken(point) & outside:
                return []
            wanted = sum(1 << place for place in left)
            clause = max(self._shortest(point, outside), key=lambda c: (self._taken(c) & wanted).bit_count())
            clauses.append(self._widened(clause, left, outside))
            taken = self._taken(clauses[-1])
            left = [place for place in left if not taken >> place & 1]
        return [] if left else clauses

    def _widened(self, clause: Clause, places: Sequence[int], outside: int) -> Clause:
        tests = {test.key: test for test in clause}
        for column in (column for column in self._columns if column.key in tests):
            others = self._taken(test for test in tests.values() if test.key != column.key)
            safe = [p for p in places if others >> p & 1 and not column.like(p) & others & outside]
            if (wider := column.around(safe)) and not wider.cells & others & outside:
                tests[column.key] = wider
        return tuple(tests.values())


class _Column:
    """One key's value in each cell."""

    def __init__(self, key: str, cells: Sequence[Cell]) -> None:
        self.key = key
        self._values: dict[str, Any] = {}
        self._cells: dict[str, int] = {}
        self._names = []
        for place, cell in enumerate(cells):
            value = cell.value(key)
            if isinstance(value, Mapping):
                value = value["max"] if key == "parallel.replicas" else value if "." in key else None
            self._names.append(name := repr(value))
            self._values[name] = value
            self._cells[name] = self._cells.get(name, 0) | 1 << place
        numbers = sorted((value, name) for name, value in self._values.items() if _is_number(value))
        self._numbers = [value for value, _ in numbers]
        self._below = [0, *itertools.accumulate((self._cells[name] for _, name in numbers), operator.or_)]

    def like(self, place: int) -> int:
        return self._cells[self._names[place]]

    def only(self, places: Sequence[int]) -> Test | None:
        names = {self._names[place] for place in places}
        return self._listed(list(names)) if len(names) == 1 else None

    def around(self, places: Sequence[int]) -> Test | None:
        """The test that takes these cells' values and no other, if it is short."""
        names = list(dict.fromkeys(self._names[place] for place in places))
        if not 0 < len(names) < len(self._values):
            return None
        return self._range([self._values[name] for name in names]) or self._listed(names)

    def _range(self, values: list[Any]) -> Test | None:
        if not all(map(_is_number, values)):
            return None
        low, high = min(values), max(values)
        first, end = bisect.bisect_left(self._numbers, low), bisect.bisect_right(self._numbers, high)
        bounds = [f">={low}"] * (first > 0) + [f"<={high}"] * (end < len(self._numbers))
        if end - first != len(values) or not bounds or (low == high and bounds != [f">={low}"]):
            return None
        text = " and ".join(self.key + bound for bound in bounds)
        return Test(self.key, ",".join(bounds), text, self._below[end] & ~self._below[first])

    def _listed(self, names: list[str]) -> Test | None:
        values = [self._values[name] for name in names]
        if len(values) > _MOST_LISTED or not all(map(_can_be_named, values)):
            return None
        cells = sum(self._cells[name] for name in names)
        if len(values) == 1:
            return Test(self.key, _literal(values[0]), term(self.key, values[0]), cells)
        spelt = " or ".join(term(self.key, value).removeprefix(f"{self.key}=") for value in values)
        return Test(self.key, [_literal(value) for value in values], f"{self.key} is {spelt}", cells)


def _keys_of(axis: str, value: Any) -> Iterator[str]:
    """What `when` can say of an axis. It reads a mapping key by key, and a list as a choice."""
    if isinstance(value, Mapping) and axis != "parallel.replicas" and "." in axis:
        for name, inner in value.items():
            yield from _keys_of(f"{axis}.{name}", inner)
    elif axis != "command" and not axis.startswith("known_issues."):
        yield axis


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _can_be_named(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_can_be_named(each) and _literal(each) == each for each in value)
    if isinstance(value, str):
        return 0 < len(value) <= 300 and not re.search("[\0\ud800-\udfff]", value)
    return value is None or isinstance(value, bool) or _is_number(value)


def _literal(value: Any) -> Any:
    """Text that `when` would read as a comparison or a glob becomes the glob that takes only it."""
    if isinstance(value, str) and _READ_AS_PATTERN.search(value):
        return re.sub(r"[*?\[<>=≥≤≠“”‘’]", r"[\g<0>]", value)
    return value
