"""Builds the cell at one point of a grid, by applying layers of config in order of precedence.

The order is: defaults, options, the suite's `set`, `adjust`, the axis values, and the other overrides.
The first three are merged once for each choice of groups, and configs share every part that they have in
common. That keeps a cell at tens of microseconds and a few kilobytes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matrixrun.cell.driver import driver_traits
from matrixrun.config import keys
from matrixrun.config.compose import Composition
from matrixrun.config.interpolation import Deferred, Resolver, RunContext
from matrixrun.config.layer import Assignment, Layer, keys_overlap
from matrixrun.config.load import LoadedConfig
from matrixrun.config.merge import settle
from matrixrun.config.run_settings import require_same_run_keys
from matrixrun.core.cell import UNSET, Cell, Config, assign_path
from matrixrun.core.engine_spelling import PREFIX, argument_value, standard_key, written_path
from matrixrun.core.errors import ConfigError
from matrixrun.core.nested import value_at
from matrixrun.core.pytest_marks import MARKS, is_mark_key
from matrixrun.core.settings import Device
from matrixrun.core.when import UNKNOWN, matches
from matrixrun.matrix.grid import AxisValue, Grid, Product, point_id
from matrixrun.matrix.pytest_collection import AXIS, PytestCollector
from matrixrun.matrix.suite_rules import SuiteRules

_REMOVABLE_ENTRIES = ("env.", "environment.packages.", "environment.overlay.")
_EMPTY: Mapping[str, Any] = {}  # Shared by all cells that have no patches or adjustments.


@dataclass(frozen=True, slots=True)
class _BaseConfig:
    """The defaults, the groups and the suite's `set`, merged for one choice of groups."""

    groups: Mapping[str, str]  # The chosen option of each group.
    config: Config
    deferred: tuple[Assignment, ...]  # The assignments that hold an interpolation.
    layer: Layer
    context: RunContext

    def resolver(self, config: Config, names: Mapping[str, Any]) -> Resolver:
        """Return a resolver for a config that was built on this one."""
        return Resolver(config, names, self.context, self.groups)


class _LayeredConfig:
    """A base config with further layers on top. An interpolation is resolved only when it is read."""

    __slots__ = ("base", "deferred", "resolver")

    def __init__(self, base: _BaseConfig, layers: Iterable[Layer], names: Mapping[str, Any]) -> None:
        config, deferred = base.config, base.deferred
        for layer in layers:
            for written in layer.values:
                assignments: Iterable[Assignment] = (written,)
                if written.needs_earlier or (deferred and _is_inside(written, deferred)):
                    assignments = settle(written, config, base.resolver(config, names).get)
                for assignment in assignments:
                    config = assign_path(config, assignment.path, assignment.value)
                    if type(assignment.value) is Deferred:
                        deferred += (assignment,)
        self.base, self.deferred = base, deferred
        self.resolver = base.resolver(config, names)

    def value(self, key: str) -> Any:
        """Return the value that a condition sees for a dotted key."""
        if key in keys.CELL_GROUPS or key in self.base.groups:
            return self.base.groups.get(key)
        if key.startswith(PREFIX):
            return argument_value(self.resolver.config["engine"], key, self.resolver.resolve)
        return UNKNOWN if key.startswith("gpu.") else self.resolver.get(key)

    def value_before_collection(self, key: str) -> Any:
        """Like `value`, for a pytest cell whose tests have not been listed yet."""
        return UNKNOWN if key == AXIS or is_mark_key(key) else self.value(key)

    def resolve(self, *, before_collection: bool = False) -> Config:
        """Return the finished config, with its interpolations resolved and its driver named.

        Before collection, it leaves out the values that cannot do without a test's marks.
        """
        config = unresolved = self.resolver.config
        for assignment in self.deferred:
            # A later layer may have replaced the interpolation.
            if _get_path(unresolved, assignment.path) is assignment.value:
                try:
                    value = self.resolver.resolve(assignment.value)
                except ConfigError as error:
                    if not (before_collection and MARKS in error.problem):
                        raise
                    # A resolver that has failed still counts the value as being resolved.
                    self.resolver = self.base.resolver(unresolved, self.resolver.names)
                    config = assign_path(config, assignment.path, UNSET)
                    continue
                removes_entry = value is None and assignment.key.startswith(_REMOVABLE_ENTRIES)
                config = assign_path(config, assignment.path, UNSET if removes_entry else value)
        return config if config.get("driver") else {**config, "driver": self.resolver.get("driver")}


class _PointLayers(NamedTuple):
    """The layers of one point of the grid, and the configs that they give."""

    adjustments: list[Layer]  # The items of `adjust` whose condition matches.
    pinned: list[Layer]  # The axis values and the other overrides, which take precedence over `adjust`.
    unadjusted: _LayeredConfig  # The config that the conditions of `adjust` are tested on.
    final: _LayeredConfig

    def assignments(self) -> list[Assignment]:
        """Return all assignments to the cell's keys, with the lowest precedence first."""
        layers = (self.final.base.layer, *self.adjustments, *self.pinned)
        return [assignment for layer in layers for assignment in layer.values]

    def rule_changes(self) -> tuple[Assignment, ...]:
        layers = (self.final.base.layer, *self.adjustments, *self.pinned)
        return tuple([change for layer in layers for change in layer.rules])


class CellBuilder:
    """Builds the cells of one grid."""

    def __init__(self, grid: Grid, loaded: LoadedConfig, device: Device, rules: SuiteRules) -> None:
        self.grid = grid
        self.base_configs: dict[Composition, _BaseConfig] = {}
        self._loaded = loaded
        self._rules = rules
        self._collector = PytestCollector(loaded.repository.cwd)
        self._choices = {**grid.set.choices, **loaded.cluster.choices}
        # Hydra appends new groups in the order of the arguments, whichever of them are axes.
        self._positions = {override.key: index for index, override in enumerate(loaded.overrides)}
        self._conditional_deletions = [choice for choice in grid.fixed.choices.values() if choice.expected]
        defaults: Config = {"device": device}
        for key in keys.CELL_KEYS:
            defaults = assign_path(defaults, key.stem.split("."), key.default)
        self._defaults = _BaseConfig({}, defaults, (), Layer(), loaded.context)

    def build(self, point: Sequence[AxisValue], product: Product) -> list[Cell]:
        """Return the point's cell, no cell if it is excluded, or one for each test that pytest collects."""
        layers = self._layers(point)
        config = layers.final
        exclude = () if product.included else self.grid.exclude
        is_pytest = driver_traits(config.resolver.get("driver")).collects_tests
        if is_pytest and config.resolver.get(AXIS) is None:
            if exclude and matches(exclude, config.value_before_collection):
                return []
            origin = self.find_origin(point, product, "pytest.tests")
            tests = self._collector.axis_values(config.resolve(before_collection=True), origin)
            return [cell for test in tests for cell in self.build((*point, test), product)]
        if is_pytest and config.resolver.get(MARKS) is None and self._reads_marks(layers):
            origin = self.find_origin(point, product, AXIS)
            marks = self._collector.marks_layer(config.resolve(before_collection=True), origin)
            layers = self._layers(point, marks)
        if exclude and matches(exclude, layers.final.value):
            return []
        return [self._build_cell(point, product, layers)]

    def find_origin(self, point: Sequence[AxisValue], product: Product, key: str) -> str:
        """Return the `file:line` or the argument that gave a key its value at this point."""
        for assignment in reversed(self._layers(point).assignments()):
            if keys_overlap(assignment.key, key):
                return assignment.node.where
        return product.where

    def trace(self, point: Sequence[AxisValue]) -> tuple[Composition, list[Assignment]]:
        """Return the files and the assignments that give a point its config."""
        layers = self._layers(point)
        composition = self._compose([*layers.adjustments, *layers.pinned], layers.final.resolver.names)
        return composition, layers.assignments()

    def _reads_marks(self, layers: _PointLayers) -> bool:
        """Whether a cell that names its test needs collection, which is slow and may work only on a node."""
        rules = self._rules.with_changes(layers.rule_changes())
        whens = [self.grid.exclude, *(item.when for item in self.grid.adjust)]
        whens += [parsed.rule.when for parsed in rules]
        if any(is_mark_key(key) for when in whens for conditions in when for key in conditions):
            return True
        assignments = [*layers.assignments(), *(change for parsed in rules for change in parsed.layer)]
        return any(MARKS in str(item.written) for item in assignments if type(item.value) is Deferred)

    def _build_cell(self, point: Sequence[AxisValue], product: Product, layers: _PointLayers) -> Cell:
        adjustments, pinned, _, final = layers
        config = final.resolve()
        matching = [
            parsed
            for parsed in self._rules.with_changes(layers.rule_changes())
            if parsed.rule.enabled and matches(parsed.rule.when, final.value) is not False
        ]
        patches = {}
        for parsed in matching:
            if parsed.rule.action == "workaround":
                patched = _LayeredConfig(
                    final.base, [*adjustments, parsed.layer, *pinned], final.resolver.names
                )
                patches[parsed.rule.name] = _diff(config, patched.resolve())
        # A filled cache would hide the compiler fault that such a rule is about.
        has_compile_rule = any(parsed.rule.kind == "compile" for parsed in matching)
        if has_compile_rule and all(assignment.key != "compile_cache" for assignment in layers.assignments()):
            config = {**config, "compile_cache": "private"}
        return Cell(
            suite=self.grid.suite.name,
            id=point_id(point),
            axes={value.name: value.label for value in point},
            config=config,
            groups=final.base.groups,
            rules=tuple([parsed.rule for parsed in matching]),
            patches=patches or _EMPTY,
            adjusted=_adjusted_values(layers) if adjustments else _EMPTY,
            included=product.included,
            volatile=final.resolver.volatile or _EMPTY,
        )

    def _layers(self, point: Sequence[AxisValue], *extra: Layer) -> _PointLayers:
        names = {value.name: value.label for value in point} | {"suite": self.grid.suite.name}
        pinned = [*[value.layer for value in point], *extra, self.grid.fixed]
        unadjusted = self._apply(pinned, names)
        adjustments = [item.layer for item in self.grid.adjust if matches(item.when, unadjusted.value)]
        final = self._apply([*adjustments, *pinned], names) if adjustments else unadjusted
        return _PointLayers(adjustments, pinned, unadjusted, final)

    def _apply(self, layers: Sequence[Layer], names: Mapping[str, Any]) -> _LayeredConfig:
        """Apply the layers to the base config of the options that they choose."""
        for deletion in self._conditional_deletions:
            others = {
                key: choice for key, choice in self.grid.fixed.choices.items() if choice is not deletion
            }
            chosen = self._compose([*layers[:-1], Layer(others)], names).groups.get(deletion.key)
            if deletion.expected and chosen != deletion.expected.value:
                deletion.node.fail(f"{deletion.key} has the option {chosen or 'null'}, so it is not deleted")
        composition = self._compose(layers, names)
        if composition not in self.base_configs:
            self.base_configs[composition] = self._base_config(composition)
        return _LayeredConfig(self.base_configs[composition], layers, names)

    def _compose(self, layers: Sequence[Layer], names: Mapping[str, Any]) -> Composition:
        choices, composer = self._choices, self.grid.suite.composer
        for layer in layers:
            if layer.choices:
                choices = {**choices, **layer.choices}
        if len(choices) > 1:
            choices = dict(sorted(choices.items(), key=lambda item: self._positions.get(item[0], -1)))
        while (composition := composer.compose(choices)).deferred:
            # An option that is named by an interpolation is resolved without the built-in groups' options.
            below = [composition.primary, composition.own, self.grid.set]
            config = _LayeredConfig(self._defaults, [*below, *layers], names).resolver.config
            unresolved = {group: choice.value for group, choice in composition.deferred.items()}
            options = {**composition.groups, **unresolved}
            for group, choice in composition.deferred.items():
                # As in a `defaults` list, a group's name alone stands for its option.
                named = {key: option for key, option in options.items() if f"${{{key}}}" in choice.node.value}
                resolver = Resolver({**config, **named}, names, self._loaded.context, composition.groups)
                choices = {**choices, group: composer.follow(choice, resolver)}
        return composition

    def _base_config(self, composition: Composition) -> _BaseConfig:
        if composition.problems:
            raise composition.problems[0]
        require_same_run_keys(composition, self._loaded.compositions[self.grid.suite.name])
        layer = composition.primary + composition.built_in + composition.own + self.grid.set
        merged = _LayeredConfig(self._defaults, [layer], {})
        groups = {group: option for group, option in composition.groups.items() if group != "cluster"}
        return _BaseConfig(groups, merged.resolver.config, merged.deferred, layer, self._loaded.context)


def _is_inside(assignment: Assignment, others: Iterable[Assignment]) -> bool:
    path = assignment.path
    return any(len(other.path) < len(path) and other.path == path[: len(other.path)] for other in others)


def _get_path(config: Config, path: Sequence[str]) -> Any:
    return value_at(config, written_path(config, path))


def _adjusted_values(layers: _PointLayers) -> dict[str, Any]:
    """Return the values that `adjust` changed, by dotted key."""
    before, after = layers.unadjusted, layers.final
    changed = {}
    for layer in layers.adjustments:
        for group in layer.choices:
            if before.value(group) != after.value(group):
                changed[group] = after.value(group)
        for assignment in layer.values:
            value = _get_path(after.resolver.config, assignment.path)
            if value != _get_path(before.resolver.config, assignment.path):
                changed[assignment.key] = after.resolver.resolve(value)
    return changed


def _keeps_keys(key: str, old: Config, new: Config) -> bool:
    kept = {standard_key(f"{key}.{name}") for name in new}
    return all(standard_key(f"{key}.{name}") in kept for name in old)


def _diff(before: Config, after: Config, prefix: str = "") -> dict[str, Any]:
    """Return the values, by dotted key, that turn `before` into `after`."""
    changed: dict[str, Any] = {}
    for name, new in after.items():
        old = before.get(name, UNSET)
        if new is old or (new == old and type(new) is type(old)):
            continue
        # A dotted key can neither remove an entry nor name one with a dot, so such a mapping is set whole.
        if (
            type(new) is type(old) is dict
            and _keeps_keys(prefix + name, old, new)
            and "." not in "".join(new)
        ):
            changed |= _diff(old, new, f"{prefix}{name}.")
        else:
            changed[prefix + name] = new
    return changed
