"""From suites and overrides to cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from matrixrun.config import keys
from matrixrun.config.layer import is_key
from matrixrun.config.load import Request, layer_of_override
from matrixrun.config.overrides import MAX_CELLS
from matrixrun.config.suite import Source
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.errors import ConfigError, nearest
from matrixrun.core.settings import Device
from matrixrun.core.when import accepts
from matrixrun.matrix.build import Builder
from matrixrun.matrix.grid import Grid, grids
from matrixrun.matrix.ids import cell_id, term
from matrixrun.matrix.rulebook import Rulebook


@dataclass(frozen=True)
class Matrix:
    """Cells come suite by suite and case by case: the product with its last axis fastest, then the rows."""

    suites: tuple[Suite, ...]
    cells: tuple[Cell, ...]


def expand(request: Request, device: Device) -> Matrix:
    planned = [(source, grids(source, request)) for source in request.sources]
    _require_within_limit([grid for _, found in planned for grid in found])
    suites, cells = [], []
    for source, found in planned:
        rulebook = Rulebook(source, request)
        suites.append(_suite(source, request, rulebook))
        cells += _with_baselines(
            _distinct(Builder(grid, request, device, rulebook) for grid in found), source
        )
    return Matrix(tuple(suites), tuple(cells))


def _require_within_limit(found: Sequence[Grid]) -> None:
    products = [product for grid in found for product in grid.products]
    if (total := sum(product.size for product in products)) > MAX_CELLS:
        largest = max(products, key=lambda product: product.size)
        shape = " × ".join(f"{len(axis):,} {axis[0].name}" for axis in largest.axes[:20] if len(axis) > 1)
        count = f"{total:,}" if total < 10**30 else "more than 10^30"
        problem = f"the matrix has {count} cells before `exclude`, and the limit is {MAX_CELLS:,}"
        raise ConfigError(largest.where, problem, f"it is {shape}; split it into cases, or shorten an axis")


def _suite(source: Source, request: Request, rulebook: Rulebook) -> Suite:
    changes = request.base.rules + source.block.set.rules
    for override in request.overrides:
        if override.key.startswith("known_issues") and not override.sweep:
            changes += layer_of_override(override).rules
    rules = tuple(each.rule for each in rulebook.under(changes))
    return Suite(name=source.name, file=source.file, description=source.description, rules=rules)


def _distinct(builders: Iterable[Builder]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for builder in builders:
        for product in builder.grid.products:
            for steps in product:
                cell = builder.cell(steps, product)
                if cell is None or (first := cells.setdefault(cell.id, cell)) is cell:
                    continue
                if first.config != cell.config:
                    hint = "give them an axis in which they differ"
                    raise ConfigError(product.where, f"two different cells have the id {cell.id}", hint)
                cells[cell.id] = replace(first, included=first.included or cell.included)
    return cells


def _with_baselines(cells: dict[str, Cell], source: Source) -> list[Cell]:
    compared = [cell for cell in cells.values() if cell.config["compare"]]
    for name in {name for cell in compared for name in cell.config["compare"]}:
        _require_axis(name, source)
    # A row may spell out an axis that its sibling leaves at the default, and then their ids differ.
    at_baseline = {
        _others(cell): cell.id
        for cell in reversed(compared)
        if all(accepts(name, value, cell.value(name)) for name, value in cell.config["compare"].items())
    }
    for cell in compared:
        compare = cell.config["compare"]
        moved = [name for name in compare if name in cell.axes and not _is_at(cell, name, compare[name])]
        if moved:
            axes = {**cell.axes, **{name: compare[name] for name in moved}}
            sibling = cell_id({name: term(name, value) for name, value in axes.items()})
            if sibling not in cells:
                sibling = at_baseline.get(_others(cell), sibling)
            if sibling != cell.id:
                cells[cell.id] = replace(cell, baseline=f"{cell.suite}:{sibling}")
    return list(cells.values())


def _is_at(cell: Cell, name: str, baseline: object) -> bool:
    return bool(cell.axes[name] == baseline or cell.value(name) == baseline)


def _others(cell: Cell) -> str:
    return repr(sorted(pair for pair in cell.axes.items() if pair[0] not in cell.config["compare"]))


def _require_axis(name: str, source: Source) -> None:
    if is_key(name) or name in source.paired:
        return
    layers = [block.set for block in (source.block, *source.cases.values())]
    places = (each.node.where for layer in layers for each in layer if each.key == f"compare.{name}")
    problem = f"compare names {name!r}, which is no key and no axis"
    raise ConfigError(next(places, source.file), problem, nearest(name, [*keys.KEYS, *source.paired]))
