"""Lists the points of a suite's case: the product of its axes and its `include` rows, after overrides."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from matrixrun.config import keys
from matrixrun.config.axis import (
    Axis,
    Option,
    read_option,
    read_options,
    replace_axes,
    require_disjoint_axes,
    require_within_limit,
)
from matrixrun.config.conditions import When, dotted_items, read_when
from matrixrun.config.layer import Assignment, Layer, flatten, is_key, keys_overlap, read_layer
from matrixrun.config.load import LoadedConfig, read_override
from matrixrun.config.overrides import Override
from matrixrun.config.project_keys import ProjectKeys
from matrixrun.config.repository import ConfigRepository
from matrixrun.config.source_value import SourceValue
from matrixrun.config.suite import Block, RawSuite
from matrixrun.config.value_types import TEXT, check_fields
from matrixrun.core.cell import assign_path, lookup
from matrixrun.core.engine_spelling import spelt_as_in, standard_key
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.masking import masked_label
from matrixrun.core.when import is_glob, parse_comparisons
from matrixrun.matrix.ids import format_term, join_terms


class AxisValue(NamedTuple):
    """One value of one axis. A point of the grid is a sequence of these."""

    name: str  # The name of the axis.
    label: Any  # The value as `Cell.axes` shows it, with secrets masked.
    term: str  # The `name=value` part of a cell id.
    layer: Layer  # What the value sets.


@dataclass(frozen=True)
class Adjustment:
    """An item of `adjust`: a layer that applies to the cells that match a condition."""

    when: When
    layer: Layer


@dataclass(frozen=True)
class Product:
    """Every combination of one value from each axis. Iterating over it gives the points."""

    axes: Sequence[Sequence[AxisValue]]
    included: bool  # Whether it comes from a row of `include`, to which `exclude` does not apply.
    where: str  # The place of that row, or else of the suite.

    @property
    def lengths(self) -> dict[str, int]:
        return {axis[0].name if axis else "": len(axis) for axis in self.axes}

    def __iter__(self) -> Iterator[tuple[AxisValue, ...]]:
        return itertools.product(*self.axes)


@dataclass(frozen=True)
class Grid:
    """The points of one case, or of a suite that has no cases, and the settings that they share."""

    suite: RawSuite
    set: Layer
    adjust: tuple[Adjustment, ...]
    exclude: When
    fixed: Layer  # The overrides that are not axes, and so apply to every cell.
    products: tuple[Product, ...]


def point_id(point: Sequence[AxisValue]) -> str:
    return join_terms({value.name: value.term for value in point})


def build_grids(suite: RawSuite, loaded: LoadedConfig) -> list[Grid]:
    """Return a grid for each selected case of the suite, or one grid if it has no cases."""
    overrides = {override.key: override for override in loaded.overrides}
    case_override = overrides.pop("case", None)
    if not suite.cases:
        return [_build_grid(suite, None, suite.block, overrides, loaded.repository)]
    cases = list(suite.cases)
    if case_override:
        known = {case for other in loaded.suites for case in other.cases}
        selected = [_read_label("case", node, known) for node in case_override.values]
        if not selected:
            hint = "choose cases with case=NAME"
            raise ConfigError(case_override.where, "the axis case cannot be deleted", hint)
        cases = [case for case in dict.fromkeys(selected) if case in suite.cases]
    return [
        _build_grid(suite, case, suite.block + suite.cases[case], overrides, loaded.repository)
        for case in cases
    ]


def _read_label(axis: str, node: SourceValue, known: Collection[str]) -> str:
    """Read the name of one value of `case` or of a paired axis."""
    label: str = TEXT.read(node, axis)
    if label not in known:
        node.fail(f"the axis {axis} has no value {label!r}", spelling_hint(label, known))
    return label


def _build_grid(
    suite: RawSuite,
    case: str | None,
    block: Block,
    overrides: Mapping[str, Override],
    repository: ConfigRepository,
) -> Grid:
    where = suite.file or "command line"
    project = repository.keys
    lengths = {name: len(axis.options) for name, axis in block.axes.items()}
    for name, override in overrides.items():
        if name in block.axes or not _is_paired(name, suite, project):
            lengths[name] = len(override.values) or 1
    require_within_limit(lengths, where)
    axes, overridden, fixed = _apply_overrides(suite, block, overrides, project)
    case_axis = [] if case is None else [[_axis_value("case", Option(case, Layer()))]]
    values = {name: [_axis_value(name, option) for option in axis.options] for name, axis in axes.items()}
    products = []
    if block.axes or not block.include:
        products.append(Product([*case_axis, *values.values()], included=False, where=where))
    for node in block.include:
        row = _read_row(node, suite, case, block, project)
        if row is not None and not _conflicts(row, fixed):
            swept = {standard_key(name) for name in overridden}
            row_axes = [[value] for value in row if standard_key(value.name) not in swept]
            row_axes += [_values_for_row(row, name, values[name]) for name in overridden]
            products.append(Product([*case_axis, *row_axes], included=True, where=node.where))
    exclude = _read_suite_condition(SourceValue(list(block.exclude), ""), suite, repository)
    adjust = tuple(_read_adjustment(node, suite, repository) for node in block.adjust)
    return Grid(suite, block.set, adjust, exclude, fixed, tuple(products))


def _is_paired(name: str, suite: RawSuite, project: ProjectKeys) -> bool:
    """Return whether an override names a paired axis, which may be that of another suite in the run."""
    return name in suite.paired or not (is_key(name) or name in project)


def _apply_overrides(
    suite: RawSuite, block: Block, overrides: Mapping[str, Override], project: ProjectKeys
) -> tuple[dict[str, Axis], list[str], Layer]:
    """Return the axes after the overrides, the names of the overridden ones, and the other overrides."""
    axes, overridden, fixed = dict(block.axes), {}, Layer()
    for name, override in _flatten_overrides(overrides, suite, block, project).items():
        if not override.values:  # `~name` deletes the axis, and any axes inside it.
            prefix = f"{standard_key(name)}."
            is_only_group = project.is_group(name) and name not in keys.KEYS
            nested = [] if is_only_group else [key for key in axes if standard_key(key).startswith(prefix)]
            deleted = {standard_key(key) for key in (name, *nested)}
            axes = {key: axis for key, axis in axes.items() if standard_key(key) not in deleted}
            if not _is_paired(name, suite, project):
                fixed += read_override(override, project)
        elif _is_paired(name, suite, project):  # This case may not have the axis.
            if name in axes:
                labels = [_read_label(name, node, suite.paired[name]) for node in override.values]
                options = tuple(option for option in axes[name].options if option.label in labels)
                overridden[name] = replace(axes[name], options=options)
        elif override.sweep or standard_key(name) in map(standard_key, axes):
            overridden[name] = Axis(name, read_options(name, override.values, project), override.where)
        else:
            fixed += read_override(override, project)
    axes = replace_axes(axes, overridden)
    # Each fixed value is checked as an axis of one value, since it must not overlap an axis either.
    fixed_axes = {}
    for assignment in fixed:
        option = Option(None, Layer.from_assignments([assignment]))
        fixed_axes[standard_key(assignment.key)] = Axis(assignment.key, (option,), assignment.node.where)
    require_disjoint_axes([*sorted(axes.values(), key=lambda axis: not axis.paired), *fixed_axes.values()])
    return axes, list(overridden), fixed


def _flatten_overrides(
    overrides: Mapping[str, Override], suite: RawSuite, block: Block, project: ProjectKeys
) -> dict[str, Override]:
    """Split mappings into dotted keys, so that `parallel={tp:2}` overrides the axis `parallel.tp`."""
    flat = {}
    for name, override in overrides.items():
        if override.sweep or not override.values or _is_paired(name, suite, project):
            flat[spelt_as_in(block.axes, name)] = override
            continue
        entry = {spelt_as_in(block.axes, name): override.values[0]}
        for key, node in flatten(entry, whole=block.axes).items():
            flat[spelt_as_in(block.axes, key)] = Override(key, (node,), False, override.where)
    return flat


def _axis_value(name: str, option: Option) -> AxisValue:
    label = masked_label(name, option.label)
    return AxisValue(name, label, format_term(name, label), option.layer)


def _read_row(
    node: SourceValue, suite: RawSuite, case: str | None, block: Block, project: ProjectKeys
) -> list[AxisValue] | None:
    """Read a row of `include`. Return None if it is for another case."""
    row = []
    for name, entry in flatten(node.entries("a row of include"), whole=block.axes).items():
        if name == "case" and suite.cases:
            if _read_label(name, entry, suite.cases) != case:
                return None
        elif name in block.axes and block.axes[name].paired:
            by_label = {option.label: option for option in block.axes[name].options}
            row.append(_axis_value(name, by_label[_read_label(name, entry, by_label)]))
        else:
            if not (is_key(name) or name in project):
                keys.require(name, entry.where, tuple(block.axes))
            row.append(_axis_value(name, read_option(name, entry, project)))
            row[-1].layer.require_cell_keys("in a row")
    require_disjoint_axes(Axis(value.name, (Option(value.label, value.layer),), node.where) for value in row)
    return row


def _conflicts(row: Sequence[AxisValue], layer: Layer) -> bool:
    """Return whether the row sets one of the layer's keys to another value."""
    return any(
        _standard_value(in_row) != _standard_value(in_layer)
        if standard_key(in_row.key) == standard_key(in_layer.key)
        else keys_overlap(in_row.key, in_layer.key)
        for in_layer in layer
        for value in row
        for in_row in value.layer
        if in_row.is_choice == in_layer.is_choice
    )


def _standard_value(assignment: Assignment) -> Any:
    if not assignment.key.startswith("engine."):
        return assignment.written
    return lookup(assign_path({}, assignment.path, assignment.written), standard_key(assignment.key))


def _values_for_row(row: Sequence[AxisValue], name: str, values: Sequence[AxisValue]) -> list[AxisValue]:
    """Return the values of an overridden axis that agree with the row."""
    if in_row := next((value for value in row if value.name == name), None):
        return [value for value in values if value.term == in_row.term]
    return [value for value in values if not _conflicts(row, value.layer)]


def _read_adjustment(node: SourceValue, suite: RawSuite, repository: ConfigRepository) -> Adjustment:
    entries = node.entries("an item of adjust")
    check_fields(entries, ("when", "set"), "an item of adjust")
    if "set" not in entries:
        node.fail("an item of adjust needs `set`", "write `- when: {...}`, and `set: {...}` below `when`")
    when = _read_suite_condition(entries.get("when", SourceValue(None, node.where)), suite, repository)
    layer = read_layer(entries["set"].entries("set"), repository.keys)
    return Adjustment(when, layer.require_cell_keys("adjusted"))


def _read_suite_condition(node: SourceValue, suite: RawSuite, repository: ConfigRepository) -> When:
    """Read a condition of `exclude` or `adjust`. Unlike a rule's, it may name only options that exist."""
    when = read_when(node, lambda name: name in suite.paired or name in repository.keys)
    for condition in node.items():
        for name, expected in dotted_items(condition.entries("a condition")):
            for item in expected.items():
                if not isinstance(item.value, str) or is_glob(item.value) or parse_comparisons(item.value):
                    continue
                group = name.partition("@")[0]
                if name in suite.paired:
                    _read_label(name, item, suite.paired[name])
                elif repository.keys.is_group(name) and not repository.find(group, str(item.value)):
                    raise repository.missing(group, str(item.value), item)
    return when
