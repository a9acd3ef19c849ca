"""Finds the sibling that a mapping of axes names, under `compare` or `baseline`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from matrixrun.config import keys
from matrixrun.config.layer import is_key, keys_overlap
from matrixrun.config.suite import RawSuite
from matrixrun.core.baseline import GateBaseline
from matrixrun.core.cell import Cell, lookup
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.when import value_matches
from matrixrun.matrix.ids import format_id

# Cells of different cases are compared only if they agree on these, or `compare` names the difference.
_KEYS_THAT_MUST_MATCH = ("model.id", "workload.task", "workload.data", "workload.rows", "workload.phases")


def assign_baselines(cells: Mapping[str, Cell], suite: RawSuite) -> list[Cell]:
    """Give each cell the keys of the siblings that its `compare` and its `baseline` name.

    For an excluded sibling, `compare` gets the key that it would have had. `baseline` gets no sibling.
    """
    finder, assigned = _BaselineFinder(cells), dict(cells)
    compared = {
        cell.id: found
        for cell, axes in _cells_with_axes(cells, "compare", suite)
        if (found := finder.find(cell, axes)) not in (None, cell.id)
    }
    _require_no_cycle(compared, suite)
    for id, found in compared.items():
        assigned[id] = replace(cells[id], baseline=f"{suite.name}:{found}")
    for cell, axes in _cells_with_axes(cells, "baseline", suite):
        found = finder.find(cell, axes)
        if found and found in cells and found != cell.id:
            baseline = GateBaseline(source=found, cell=f"{suite.name}:{found}")
        else:
            is_self = not any(_differs(cell, name, value) for name, value in axes.items())
            baseline = GateBaseline(source=format_id(axes), is_self=is_self or found == cell.id)
        assigned[cell.id] = replace(assigned[cell.id], gate_baseline=baseline)
    return list(assigned.values())


def connected_groups(links: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """Group the keys that are linked to each other, also through a key that has no entry of its own."""
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    for key, others in links.items():
        for other in others:
            if root(key) != root(other):
                parents[root(key)] = root(other)
    groups: dict[str, list[str]] = {}
    for key in links:
        groups.setdefault(root(key), []).append(key)
    return list(groups.values())


def _cells_with_axes(
    cells: Mapping[str, Cell], key: str, suite: RawSuite
) -> Sequence[tuple[Cell, Mapping[str, Any]]]:
    """Return each cell in which this key names a sibling, with the axes that it gives."""
    found = [(cell, axes) for cell in cells.values() if (axes := cell.config.get(key)) and type(axes) is dict]
    for name in {name for _, axes in found for name in axes}:
        if not any(name in cell.groups for cell in cells.values()):
            _require_comparable(key, name, suite)
    return found


def has_value(cell: Cell, name: str, value: Any) -> bool:
    """Whether the cell has the baseline value that is given for a key or an axis."""
    actual = cell.value(name)
    return value in (cell.axes.get(name, actual), actual) or value_matches(name, value, actual)


class _BaselineFinder:
    """Looks among one suite's cells, which are given by id."""

    def __init__(self, cells: Mapping[str, Cell]) -> None:
        self._cells = cells
        self._axes = {name for cell in cells.values() for name in cell.axes} - {"case"}
        self._axes_by_key: dict[str, set[str]] = {}
        self._candidates: dict[str, dict[tuple[str, ...], dict[str, list[Cell]]]] = {}

    def find(self, cell: Cell, compare: Mapping[str, Any]) -> str | None:
        """Return the id of the cell that has the baseline values, and is otherwise the same.

        The exact id is tried first, then a cell that agrees on all other axes, and then another case.
        The result may be the id of a cell that is excluded.
        """
        differing = {name: value for name, value in compare.items() if _differs(cell, name, value)}
        if not differing:
            return None
        varied = {name: differing[name] for name in differing if name in cell.axes or self._find_axes(name)}
        if not varied:
            return self._in_other_case(cell, compare, set(compare))
        expected_id = format_id({**cell.axes, **varied})
        if expected_id in self._cells:
            return expected_id
        # The baseline cell may differ from this one on these axes.
        free = set(compare).union(*(self._find_axes(name) for name in varied if name not in cell.axes))
        wanted = {name: value for name, value in compare.items() if name in varied or name not in differing}
        names = tuple(sorted(cell.axes.keys() - free))
        if matches := self._candidates_for(wanted, free).get(names, {}).get(_values(cell, names)):
            return _nearest(cell, matches)
        case_may_differ = "case" in varied or varied.keys().isdisjoint(cell.axes)
        if case_may_differ and (found := self._in_other_case(cell, compare, free)):
            return found
        is_on_an_axis = any(name in cell.axes or self._find_axes(name) & cell.axes.keys() for name in varied)
        return expected_id if is_on_an_axis else None

    def _in_other_case(self, cell: Cell, compare: Mapping[str, Any], free: set[str]) -> str | None:
        """Look in the other cases. They may lack some of this cell's axes."""
        if "case" not in cell.axes:
            return None
        must_match = [
            key for key in _KEYS_THAT_MUST_MATCH if not any(keys_overlap(key, name) for name in free)
        ]
        candidates = [
            other
            for names, by_values in self._candidates_for(compare, free | {"case"}).items()
            for other in by_values.get(_values(cell, names), ())
            if other.axes["case"] != cell.axes["case"]
            if all(lookup(other.config, key) == lookup(cell.config, key) for key in must_match)
        ]
        return _nearest(cell, candidates) if candidates else None

    def _candidates_for(
        self, wanted: Mapping[str, Any], free: set[str]
    ) -> dict[tuple[str, ...], dict[str, list[Cell]]]:
        """Return the cells that have the wanted values, by the names and values of the axes not in `free`."""
        cache_key = repr((wanted, sorted(free)))
        if cache_key not in self._candidates:
            found = self._candidates[cache_key] = {}
            for cell in self._cells.values():
                if all(has_value(cell, name, value) for name, value in wanted.items()):
                    names = tuple(sorted(cell.axes.keys() - free))
                    found.setdefault(names, {}).setdefault(_values(cell, names), []).append(cell)
        return self._candidates[cache_key]

    def _find_axes(self, key: str) -> set[str]:
        """Return the axes that change a key: directly, or through a group, a pairing, `adjust` or `${}`."""
        if key not in self._axes_by_key:
            cells = list(self._cells.values())
            values = [repr(cell.value(key)) for cell in cells]
            axes = self._axes if len(set(values)) > 1 else ()
            self._axes_by_key[key] = {axis for axis in axes if axis == key or _changes(axis, cells, values)}
        return self._axes_by_key[key]


def _differs(cell: Cell, name: str, value: Any) -> bool:
    # On an axis the value must be exact, so that a baseline such as "a*" is not read as a glob.
    if name in cell.axes:
        return value not in (cell.axes[name], cell.value(name))
    return not has_value(cell, name, value)


def _changes(axis: str, cells: Sequence[Cell], values: Sequence[str]) -> bool:
    """Whether two cells that differ in only this axis have different values."""
    first: dict[str, str] = {}
    return any(
        first.setdefault(_other_axes(cell, axis), value) != value
        for cell, value in zip(cells, values, strict=True)
    )


def _other_axes(cell: Cell, axis: str) -> str:
    return repr(sorted(item for item in cell.axes.items() if item[0] != axis))


def _values(cell: Cell, names: Iterable[str]) -> str:
    """Return the cell's values on these axes, as text, because they may be unhashable."""
    return repr([cell.axes[name] if name in cell.axes else cell.value(name) for name in names])


def _nearest(cell: Cell, candidates: Sequence[Cell]) -> str:
    """Return the id of the candidate that shares the most axis values with the cell, or else the first."""
    return max(candidates, key=lambda other: sum(item in other.axes.items() for item in cell.axes.items())).id


def _require_no_cycle(baselines: Mapping[str, str | None], suite: RawSuite) -> None:
    """Each cell waits for its baseline cell to finish, so the cells of a cycle would wait for ever."""
    for start in baselines:
        chain = [start]
        while (following := baselines.get(chain[-1])) and following not in chain:
            chain.append(following)
        if following:
            problem = f"compare makes the cells {chain[-1]} and {following} each a baseline of the other"
            raise ConfigError(_written_at(suite, "compare"), problem, "give them the same baseline values")


def _require_comparable(key: str, name: str, suite: RawSuite) -> None:
    if not (is_key(name) or name in suite.paired):
        problem = f"{key} names {name!r}, which is no key and no axis"
        hint = spelling_hint(name, [*keys.KEYS, *suite.paired])
        raise ConfigError(_written_at(suite, f"{key}.{name}"), problem, hint)


def _written_at(suite: RawSuite, key: str) -> str:
    assignments = (assignment for block in (suite.block, *suite.cases.values()) for assignment in block.set)
    places = (assignment.node.where for assignment in assignments if keys_overlap(assignment.key, key))
    return next(places, suite.file)
