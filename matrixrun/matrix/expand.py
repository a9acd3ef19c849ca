"""From suites and overrides to cells."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from matrixrun.config import keys
from matrixrun.config.axis import require_within_limit
from matrixrun.config.conditions import dotted_items
from matrixrun.config.layer import is_key, keys_overlap
from matrixrun.config.load import LoadedConfig
from matrixrun.config.suite import RawSuite
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.settings import Device
from matrixrun.core.when import value_matches
from matrixrun.matrix.build import Builder
from matrixrun.matrix.grid import grids
from matrixrun.matrix.ids import cell_id, format_term
from matrixrun.matrix.pytest_collection import AXIS
from matrixrun.matrix.suite_rules import SuiteRules


@dataclass(frozen=True)
class Matrix:
    """Cells come suite by suite and case by case: the product with its last axis fastest, then the rows.

    `left_out` counts the cells that filters, coverage or a shard took away, and `remarks` tell of them.
    `unread` has the reason for each model whose config could not be read, by the model's id.
    """

    suites: tuple[Suite, ...]
    cells: tuple[Cell, ...]
    remarks: tuple[str, ...] = ()
    left_out: int = 0
    unread: Mapping[str, str] = field(default_factory=dict)

    def subset(self, keys: Container[str], *remarks: str) -> "Matrix":
        cells = tuple(cell for cell in self.cells if cell.key in keys)
        left_out = self.left_out + len(self.cells) - len(cells)
        return replace(self, cells=cells, remarks=(*self.remarks, *remarks), left_out=left_out)


def expand(request: LoadedConfig, device: Device) -> Matrix:
    planned = [(source, grids(source, request)) for source in request.sources]
    total = 0
    for product in (product for _, found in planned for grid in found for product in grid.products):
        total = require_within_limit(product.lengths, product.where, total)
    suites, cells, builders = [], [], []
    for source, found in planned:
        rulebook = SuiteRules(source, request)
        own = [Builder(grid, request, device, rulebook) for grid in found]
        cells += _with_baselines(_distinct(own), source)
        rules = rulebook.all()
        suites.append(Suite(name=source.name, file=source.file, description=source.description, rules=rules))
        builders += own
    _require_deleted(request, builders)
    return Matrix(tuple(suites), tuple(cells))


def find_origin(request: LoadedConfig, cell: Cell, key: str) -> str:
    """The `file:line` or the argument that gave a cell's key its value, for an error found later."""
    source = next(source for source in request.sources if source.name == cell.suite)
    ids = (
        cell.id,
        cell_id({name: format_term(name, value) for name, value in cell.axes.items() if name != AXIS}),
    )
    return next(
        Builder(grid, request, cell.config["device"], SuiteRules(source, request)).place(steps, product, key)
        for grid in grids(source, request)
        for product in grid.products
        for steps in product
        if cell_id({step.name: step.term for step in steps}) in ids
    )


def _require_deleted(request: LoadedConfig, builders: Sequence[Builder]) -> None:
    """As in Hydra, deleting what nothing sets is a mistake: the name is most likely misspelt."""
    for override in request.overrides:
        key = keys.find(override.key)
        if override.values or key is None or key.stem == override.key:
            continue
        layers = [base.layer for builder in builders for base in builder.bases.values()]
        layers += [each.layer for builder in builders for each in builder.grid.adjust]
        written = {each.key for layer in layers for each in layer.values}
        for block in (
            block for source in request.sources for block in (source.block, *source.cases.values())
        ):
            written.update(
                block.axes, (name for row in block.include for name, _ in dotted_items(row.entries("a row")))
            )
        if not any(keys_overlap(name, override.key) for name in written):
            raise ConfigError(
                override.where, f"nothing sets {override.key}", spelling_hint(override.key, written)
            )


def _distinct(builders: Iterable[Builder]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for builder in builders:
        for product in builder.grid.products:
            for cell in (cell for steps in product for cell in builder.cells(steps, product)):
                if (first := cells.setdefault(cell.id, cell)) is cell:
                    continue
                if first.config != cell.config:
                    hint = "give them an axis in which they differ"
                    raise ConfigError(product.where, f"two different cells have the id {cell.id}", hint)
                cells[cell.id] = replace(first, included=first.included or cell.included)
    return cells


def _with_baselines(cells: dict[str, Cell], source: RawSuite) -> list[Cell]:
    compared = [cell for cell in cells.values() if cell.config["compare"]]
    for name in {name for cell in compared for name in cell.config["compare"]}:
        _require_axis(name, source)
    # A row may spell out an axis that its sibling leaves at the default, and then their ids differ.
    at_baseline = {
        _others(cell): cell.id
        for cell in reversed(compared)
        if all(value_matches(name, value, cell.value(name)) for name, value in cell.config["compare"].items())
    }
    for cell in compared:
        compare = cell.config["compare"]
        moved = [name for name in compare if name in cell.axes and not _is_at(cell, name, compare[name])]
        if moved:
            axes = {**cell.axes, **{name: compare[name] for name in moved}}
            sibling = cell_id({name: format_term(name, value) for name, value in axes.items()})
            if sibling not in cells:
                sibling = at_baseline.get(_others(cell), sibling)
            if sibling != cell.id:
                cells[cell.id] = replace(cell, baseline=f"{cell.suite}:{sibling}")
    return list(cells.values())


def _is_at(cell: Cell, name: str, baseline: object) -> bool:
    return bool(cell.axes[name] == baseline or cell.value(name) == baseline)


def _others(cell: Cell) -> str:
    return repr(sorted(pair for pair in cell.axes.items() if pair[0] not in cell.config["compare"]))


def _require_axis(name: str, source: RawSuite) -> None:
    if is_key(name) or name in source.paired:
        return
    layers = [block.set for block in (source.block, *source.cases.values())]
    places = (each.node.where for layer in layers for each in layer if each.key == f"compare.{name}")
    problem = f"compare names {name!r}, which is no key and no axis"
    raise ConfigError(next(places, source.file), problem, spelling_hint(name, [*keys.KEYS, *source.paired]))
