"""The points of one case under the command line: the product of its axes, and its rows."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from matrixrun.config import keys
from matrixrun.config.axis import (
    Axis,
    Option,
    read_option,
    read_options,
    require_disjoint_axes,
    require_within_limit,
)
from matrixrun.config.conditions import When, dotted_items, read_when
from matrixrun.config.layer import Layer, flatten, is_key, keys_overlap, read_layer
from matrixrun.config.load import LoadedConfig, read_override
from matrixrun.config.overrides import Override
from matrixrun.config.repository import ConfigRepository
from matrixrun.config.source_value import SourceValue
from matrixrun.config.suite import Block, RawSuite
from matrixrun.config.value_types import TEXT, check_fields
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.masking import masked_label
from matrixrun.core.when import is_glob, parse_comparisons
from matrixrun.matrix.ids import format_term


class AxisValue(NamedTuple):
    """One axis at one value. `term` is its part of an id."""

    name: str
    label: Any
    term: str
    layer: Layer


@dataclass(frozen=True)
class Adjustment:
    when: When
    layer: Layer


@dataclass(frozen=True)
class Product:
    """Every combination of one step from each axis. `where` is the row's place, or else the suite's."""

    axes: Sequence[Sequence[AxisValue]]
    included: bool
    where: str

    @property
    def lengths(self) -> dict[str, int]:
        return {axis[0].name if axis else "": len(axis) for axis in self.axes}

    def __iter__(self) -> Iterator[tuple[AxisValue, ...]]:
        return itertools.product(*self.axes)


@dataclass(frozen=True)
class Grid:
    """`fixed` is what the command line sets in every cell without being an axis."""

    source: RawSuite
    set: Layer
    adjust: tuple[Adjustment, ...]
    exclude: When
    fixed: Layer
    products: tuple[Product, ...]


def grids(source: RawSuite, request: LoadedConfig) -> list[Grid]:
    overrides = {override.key: override for override in request.overrides}
    chosen = overrides.pop("case", None)
    if not source.cases:
        return [_grid(source, None, source.block, overrides, request.repository)]
    names = list(source.cases)
    if chosen:
        known = {name for each in request.sources for name in each.cases}
        wanted = [_named("case", node, known) for node in chosen.values]
        if not wanted:
            raise ConfigError(chosen.where, "the axis case cannot be deleted", "choose cases with case=NAME")
        names = [name for name in dict.fromkeys(wanted) if name in source.cases]
    return [
        _grid(source, name, source.block + source.cases[name], overrides, request.repository)
        for name in names
    ]


def _named(axis: str, node: SourceValue, known: set[str]) -> str:
    name: str = TEXT.read(node, axis)
    if name not in known:
        node.fail(f"the axis {axis} has no value {name!r}", spelling_hint(name, known))
    return name


def _grid(
    source: RawSuite,
    case: str | None,
    block: Block,
    overrides: Mapping[str, Override],
    repository: ConfigRepository,
) -> Grid:
    lengths = {name: len(axis.options) for name, axis in block.axes.items()}
    lengths |= {
        name: len(each.values) or 1 for name, each in overrides.items() if is_key(name) or name in lengths
    }
    require_within_limit(lengths, source.file or "command line")
    axes, given, fixed = _overridden(source, block, overrides)
    first = [] if case is None else [[_step("case", Option(case, Layer()))]]
    steps = {name: [_step(name, option) for option in axis.options] for name, axis in axes.items()}
    products = []
    if block.axes or not block.include:
        products.append(Product([*first, *steps.values()], False, source.file or "command line"))
    for node in block.include:
        row = _row(node, source, case, block)
        if row is not None and not _clash(row, fixed):
            free = [_left_for(row, name, steps[name]) for name in given]
            own = [[step] for step in row if step.name not in given]
            products.append(Product([*first, *own, *free], True, node.where))
    exclude = _when(SourceValue(list(block.exclude), ""), source, repository)
    adjust = tuple(_adjustment(node, source, repository) for node in block.adjust)
    return Grid(source, block.set, adjust, exclude, fixed, tuple(products))


def _overridden(
    source: RawSuite, block: Block, overrides: Mapping[str, Override]
) -> tuple[dict[str, Axis], list[str], Layer]:
    """The axes under the overrides, the names of those that the command line gave, and what else it sets."""
    axes, given, fixed = dict(block.axes), {}, Layer()
    for name, override in _by_axis(overrides, block).items():
        if not override.values:
            inner = [] if name in keys.GROUPS else [key for key in axes if key.startswith(f"{name}.")]
            axes = {key: axis for key, axis in axes.items() if key not in (name, *inner)}
            fixed += read_override(override) if is_key(name) else Layer()
        elif not is_key(name):
            if name in axes:
                labels = [_named(name, node, source.paired[name]) for node in override.values]
                options = tuple(option for option in axes[name].options if option.label in labels)
                given[name] = replace(axes[name], options=options)
        elif override.sweep or name in axes:
            given[name] = Axis(name, read_options(name, override.values), override.where)
        else:
            fixed += read_override(override)
    axes |= given
    single = {
        each.key: Axis(each.key, (Option(None, Layer.from_assignments([each])),), each.node.where)
        for each in fixed
    }
    require_disjoint_axes([*sorted(axes.values(), key=lambda axis: not axis.paired), *single.values()])
    return axes, list(given), fixed


def _by_axis(overrides: Mapping[str, Override], block: Block) -> dict[str, Override]:
    """`parallel={tp:2}` overrides the axis `parallel.tp`."""
    found = {}
    for name, override in overrides.items():
        if override.sweep or not override.values or not is_key(name):
            found[name] = override
            continue
        for key, node in flatten({name: override.values[0]}, whole=block.axes).items():
            found[key] = Override(key, (node,), False, override.where)
    return found


def _step(name: str, option: Option) -> AxisValue:
    label = masked_label(name, option.label)
    return AxisValue(name, label, format_term(name, label), option.layer)


def _row(node: SourceValue, source: RawSuite, case: str | None, block: Block) -> list[AxisValue] | None:
    """None if the row is for another case."""
    steps = []
    for name, value in flatten(node.entries("a row of include"), whole=block.axes).items():
        if name == "case" and source.cases:
            if _named(name, value, set(source.cases)) != case:
                return None
        elif name in block.axes and not is_key(name):
            steps.append(_step(name, block.axes[name].find_option(value)))
        else:
            if not is_key(name):
                keys.require(name, value.where, tuple(block.axes))
            steps.append(_step(name, read_option(name, value)))
            steps[-1].layer.require_cell_keys("in a row")
    require_disjoint_axes(Axis(step.name, (Option(step.label, step.layer),), node.where) for step in steps)
    return steps


def _clash(row: Sequence[AxisValue], layer: Layer) -> bool:
    """Whether the row sets one of the layer's keys to another value."""
    return any(
        own.written != other.written if own.key == other.key else keys_overlap(own.key, other.key)
        for other in layer
        for step in row
        for own in step.layer
        if (own.key in keys.GROUPS) == (other.key in keys.GROUPS)
    )


def _left_for(row: Sequence[AxisValue], name: str, steps: Sequence[AxisValue]) -> list[AxisValue]:
    """The values of a command-line axis that a row can take."""
    if own := next((step for step in row if step.name == name), None):
        return [step for step in steps if step.term == own.term]
    return [step for step in steps if not _clash(row, step.layer)]


def _adjustment(node: SourceValue, source: RawSuite, repository: ConfigRepository) -> Adjustment:
    entries = node.entries("an item of adjust")
    check_fields(entries, ("when", "set"), "an item of adjust")
    if "set" not in entries:
        node.fail("an item of adjust needs `set`", "write `- when: {...}`, and `set: {...}` below `when`")
    when = _when(entries.get("when", SourceValue(None, node.where)), source, repository)
    return Adjustment(when, read_layer(entries["set"].entries("set")).require_cell_keys("adjusted"))


def _when(node: SourceValue, source: RawSuite, repository: ConfigRepository) -> When:
    """A suite's own conditions must name options and values that exist."""
    when = read_when(node, source.paired.__contains__)
    for name, value in (pair for item in node.items() for pair in dotted_items(item.entries("a condition"))):
        for each in value.items():
            if not isinstance(each.value, str) or is_glob(each.value) or parse_comparisons(each.value):
                continue
            if name in keys.CELL_GROUPS:
                repository.option(name, str(each.value), each)
            elif name in source.paired:
                _named(name, each, source.paired[name])
    return when
