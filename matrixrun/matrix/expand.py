"""Expands the loaded suites and overrides into cells."""

import logging
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from matrixrun.config.axis import require_within_limit
from matrixrun.config.load import LoadedConfig
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.settings import Device
from matrixrun.matrix.baselines import assign_baselines
from matrixrun.matrix.build import CellBuilder
from matrixrun.matrix.grid import AxisValue, Grid, Product, build_grids, point_id
from matrixrun.matrix.ids import format_id
from matrixrun.matrix.override_check import require_overridden_keys_exist
from matrixrun.matrix.pytest_collection import AXIS
from matrixrun.matrix.suite_rules import SuiteRules

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Matrix:
    """The cells of a run, ordered by suite and case: the product, last axis fastest, then `include` rows."""

    suites: tuple[Suite, ...]
    cells: tuple[Cell, ...]
    notices: tuple[str, ...] = ()  # Sentences for the user about the cells that were left out.
    left_out: int = 0  # The number of cells that filters, coverage or sharding removed.
    read_errors: Mapping[str, str] = field(default_factory=dict)  # Why a model's config was not read.
    cwd: Path = field(default_factory=Path)  # The folder that the cells run in.

    def subset(self, keys: Container[str], *notices: str) -> "Matrix":
        """Return a matrix of only the cells with these keys."""
        cells = tuple(cell for cell in self.cells if cell.key in keys)
        left_out = self.left_out + len(self.cells) - len(cells)
        return replace(self, cells=cells, notices=(*self.notices, *notices), left_out=left_out)


def expand(loaded: LoadedConfig, device: Device) -> Matrix:
    """Build every cell of every loaded suite, for a run on this device."""
    suite_grids = [(suite, build_grids(suite, loaded)) for suite in loaded.suites]
    # The size is checked before any cell is built, so that a huge matrix fails at once.
    total = 0
    for product in (product for _, grids in suite_grids for grid in grids for product in grid.products):
        total = require_within_limit(product.lengths, product.where, total)
    suites, cells, all_builders = [], [], []
    for suite, grids in suite_grids:
        rules = SuiteRules(suite, loaded)
        builders = [CellBuilder(grid, loaded, device, rules) for grid in grids]
        cells += assign_baselines(_build_distinct_cells(builders), suite)
        now = loaded.context.now.timestamp() if any(cell.volatile for cell in cells) else None
        suites.append(
            Suite(name=suite.name, file=suite.file, description=suite.description, rules=rules.all(), now=now)
        )
        all_builders += builders
    require_overridden_keys_exist(loaded, all_builders)
    logger.debug("expanded %d suites into %d cells for %s", len(suites), len(cells), device)
    return Matrix(tuple(suites), tuple(cells))


def point_ids(cell: Cell) -> set[str]:
    """Return the ids that the cell's point may have. A collected pytest test is not part of the point."""
    return {cell.id, format_id({name: value for name, value in cell.axes.items() if name != AXIS})}


def find_point(loaded: LoadedConfig, cell: Cell) -> tuple[Grid, Product, tuple[AxisValue, ...]]:
    """Return the grid, the product and the point that a cell was built from."""
    suite = next(suite for suite in loaded.suites if suite.name == cell.suite)
    ids = point_ids(cell)
    return next(
        (grid, product, point)
        for grid in build_grids(suite, loaded)
        for product in grid.products
        for point in product
        if point_id(point) in ids
    )


def find_origin(loaded: LoadedConfig, cell: Cell, key: str) -> str:
    """Return the `file:line` or the argument that gave a cell's key its value. It is slow, and for errors."""
    grid, product, point = find_point(loaded, cell)
    builder = CellBuilder(grid, loaded, CellConfig(cell.config).device, SuiteRules(grid.suite, loaded))
    return builder.find_origin(point, product, key)


def _build_distinct_cells(builders: Iterable[CellBuilder]) -> dict[str, Cell]:
    """Return a suite's cells by id. A row of `include` that repeats a cell is merged with it."""
    cells: dict[str, Cell] = {}
    for builder in builders:
        for product in builder.grid.products:
            for cell in (cell for point in product for cell in builder.build(point, product)):
                if (first := cells.setdefault(cell.id, cell)) is cell:
                    continue
                if first.config != cell.config:
                    hint = "give them an axis in which they differ"
                    raise ConfigError(product.where, f"two different cells have the id {cell.id}", hint)
                cells[cell.id] = replace(first, included=first.included or cell.included)
    return cells
