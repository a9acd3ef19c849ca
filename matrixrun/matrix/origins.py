"""Traces where each value of a cell came from, for `--cfg` and `--info`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from matrixrun.config.compose import Composition
from matrixrun.config.interpolation import is_mandatory
from matrixrun.config.layer import Assignment, list_key
from matrixrun.config.load import LoadedConfig
from matrixrun.core.cell import UNSET, Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.engine_spelling import standard_key
from matrixrun.matrix.build import CellBuilder
from matrixrun.matrix.expand import point_ids
from matrixrun.matrix.grid import build_grids, point_id
from matrixrun.matrix.suite_rules import SuiteRules


@dataclass(frozen=True)
class Origins:
    """Where one cell's config came from."""

    files: tuple[tuple[str, str], ...]  # In order of precedence, each with the key that it is placed under.
    places: Mapping[str, tuple[int, str]]  # By key: the rank and the place of its last assignment.

    def find(self, key: str) -> str | None:
        """Return the `file:line` that gave a dotted key its value, or None if it has its default."""
        parts = standard_key(key).split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        return max((self.places[name] for name in prefixes if name in self.places), default=(0, None))[1]


def trace(loaded: LoadedConfig, cells: Sequence[Cell], arguments: Collection[str]) -> dict[str, Origins]:
    """Return the origins of cells, by their keys. `arguments` may hold secrets, so they are not shown."""
    found: dict[str, Origins] = {}
    for suite in loaded.suites:
        by_point: dict[str, list[Cell]] = {}
        for cell in (cell for cell in cells if cell.suite == suite.name):
            for id in point_ids(cell):
                by_point.setdefault(id, []).append(cell)
        for grid in build_grids(suite, loaded) if by_point else ():
            builder = CellBuilder(grid, loaded, CellConfig(cells[0].config).device, SuiteRules(suite, loaded))
            for point in (point for product in grid.products for point in product):
                for cell in by_point.pop(point_id(point), ()):
                    composition, assignments = builder.trace(point)
                    found[cell.key] = Origins(_files(composition, loaded), _places(assignments, arguments))
    return found


def _files(composition: Composition, loaded: LoadedConfig) -> tuple[tuple[str, str], ...]:
    name = loaded.repository.display_name
    return tuple(
        (name(item.file.path), item.package or "_global_")
        for item in composition.included
        if item.file and not item.file.model_id
    )


def _places(assignments: Sequence[Assignment], arguments: Collection[str]) -> dict[str, tuple[int, str]]:
    starts = {argument[:200] for argument in arguments}
    places = {}
    for rank, assignment in enumerate(assignments):
        key, where = standard_key(assignment.key), assignment.node.where
        place = (rank, "command line" if where[:200] in starts else where)
        if not (is_mandatory(assignment.node) and assignment.needs_earlier) and assignment.value is not UNSET:
            places[key] = place
        if (whole := list_key(key)) != key and whole in places:
            places[whole] = (rank, f"{places[whole][1]}, then {place[1]}")
    return places
