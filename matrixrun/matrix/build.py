"""Builds the cell at one point of a grid, by applying layers of config in order of precedence.

The order is: defaults, groups, the suite's `set`, `adjust`, the axis values, and the other overrides.
The first three are merged once for each choice of groups, and configs share every part that they have in
common. That keeps a cell at tens of microseconds and a few kilobytes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matrixrun.cell.driver import driver_traits
from matrixrun.config import keys
from matrixrun.config.interpolation import Deferred, Resolver
from matrixrun.config.layer import Assignment, Layer, keys_overlap
from matrixrun.config.load import LoadedConfig
from matrixrun.core.cell import UNSET, Cell, Config, assign_path
from matrixrun.core.engine_spelling import PREFIX, argument_value, standard_key, written_path
from matrixrun.core.settings import Device
from matrixrun.core.when import UNKNOWN, matches
from matrixrun.matrix.grid import AxisValue, Grid, Product, point_id
from matrixrun.matrix.pytest_collection import AXIS, PytestCollector
from matrixrun.matrix.suite_rules import SuiteRules

_EMPTY: Mapping[str, Any] = {}  # Shared by all cells that have no patches or adjustments.


@dataclass(frozen=True, slots=True)
class _BaseConfig:
    """The defaults, the groups and the suite's `set`, merged for one choice of groups."""

    groups: Mapping[str, str]  # The chosen option of each group.
    config: Config
    deferred: tuple[Assignment, ...]  # The assignments that hold an interpolation.
    layer: Layer
    environ: Mapping[str, str]


class _LayeredConfig:
    """A base config with further layers on top. An interpolation is resolved only when it is read."""

    __slots__ = ("base", "deferred", "resolver")

    def __init__(self, base: _BaseConfig, layers: Iterable[Layer], names: Mapping[str, Any]) -> None:
        config, deferred = base.config, base.deferred
        for layer in layers:
            for assignment in layer.values:
                config = assign_path(config, assignment.path, assignment.value)
                if type(assignment.value) is Deferred:
                    deferred += (assignment,)
        self.base, self.deferred, self.resolver = base, deferred, Resolver(config, names, base.environ)

    def value(self, key: str) -> Any:
        """Return the value that a condition sees for a dotted key."""
        if key in keys.CELL_GROUPS:
            return self.base.groups.get(key)
        if key.startswith(PREFIX):
            return argument_value(self.resolver.config["engine"], key, self.resolver.resolve)
        return UNKNOWN if key.startswith("gpu.") else self.resolver.get(key)

    def value_before_collection(self, key: str) -> Any:
        """Like `value`, for a pytest cell whose tests have not been listed yet."""
        return UNKNOWN if key == AXIS else self.value(key)

    def resolve(self) -> Config:
        """Return the finished config, with its interpolations resolved and its driver named."""
        config = unresolved = self.resolver.config
        for assignment in self.deferred:
            # A later layer may have replaced the interpolation.
            if _get_path(unresolved, assignment.path) is assignment.value:
                value = self.resolver.resolve(assignment.value)
                removes_entry = value is None and assignment.key.startswith(("env.", "environment.packages."))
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


class CellBuilder:
    """Builds the cells of one grid."""

    def __init__(self, grid: Grid, loaded: LoadedConfig, device: Device, rules: SuiteRules) -> None:
        self.grid = grid
        self.base_configs: dict[tuple[Any, ...], _BaseConfig] = {}  # By the choice of groups.
        self._loaded = loaded
        self._rules = rules
        self._collector = PytestCollector(loaded.repository.cwd)
        self._choices = {**loaded.base.choices, **grid.set.choices}
        self._defaults: Config = {"device": device}
        for key in keys.CELL_KEYS:
            self._defaults = assign_path(self._defaults, key.stem.split("."), key.default)

    def build(self, point: Sequence[AxisValue], product: Product) -> list[Cell]:
        """Return the point's cell, no cell if it is excluded, or one for each test that pytest collects."""
        layers = self._layers(point)
        config = layers.final
        exclude = () if product.included else self.grid.exclude
        if driver_traits(config.resolver.get("driver")).collects_tests and config.resolver.get(AXIS) is None:
            if exclude and matches(exclude, config.value_before_collection):
                return []
            origin = self.find_origin(point, product, "pytest.tests")
            tests = self._collector.axis_values(config.resolve(), origin)
            return [cell for test in tests for cell in self.build((*point, test), product)]
        if exclude and matches(exclude, config.value):
            return []
        return [self._build_cell(point, product, layers)]

    def find_origin(self, point: Sequence[AxisValue], product: Product, key: str) -> str:
        """Return the `file:line` or the argument that gave a key its value at this point."""
        for assignment in reversed(self._layers(point).assignments()):
            if keys_overlap(assignment.key, key):
                return assignment.node.where
        return product.where

    def _build_cell(self, point: Sequence[AxisValue], product: Product, layers: _PointLayers) -> Cell:
        adjustments, pinned, _, final = layers
        config = final.resolve()
        rule_changes = [
            change for layer in (final.base.layer, *adjustments, *pinned) for change in layer.rules
        ]
        matching = [
            parsed
            for parsed in self._rules.with_changes(tuple(rule_changes))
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
        )

    def _layers(self, point: Sequence[AxisValue]) -> _PointLayers:
        names = {value.name: value.label for value in point} | {"suite": self.grid.suite.name}
        pinned = [*[value.layer for value in point], self.grid.fixed]
        unadjusted = self._apply(pinned, names)
        adjustments = [item.layer for item in self.grid.adjust if matches(item.when, unadjusted.value)]
        final = self._apply([*adjustments, *pinned], names) if adjustments else unadjusted
        return _PointLayers(adjustments, pinned, unadjusted, final)

    def _apply(self, layers: Sequence[Layer], names: Mapping[str, Any]) -> _LayeredConfig:
        """Apply the layers to the base config of the groups that they choose."""
        choices = self._choices
        for layer in layers:
            if layer.choices:
                choices = {**choices, **layer.choices}
        options = {group: choice.value for group, choice in choices.items() if group != "cluster"}
        if Deferred in map(type, options.values()):
            # An option that is named by an interpolation is resolved in a config that has no groups yet.
            options = _LayeredConfig(self._base_config({}, choices), layers, names).resolver.resolve(options)
        return _LayeredConfig(self._base_config(options, choices), layers, names)

    def _base_config(
        self, options: Mapping[str, str | None], choices: Mapping[str, Assignment]
    ) -> _BaseConfig:
        defaults, environ = self._loaded.base.choices, self._loaded.environ
        # A group is open if it is null only by default. Another group's option may then choose for it.
        open_groups = [
            group for group, name in options.items() if not name and choices[group] is defaults.get(group)
        ]
        cache_key = (*options.items(), *open_groups)
        if cache_key not in self.base_configs:
            loaded_options = self._load_options(options, choices, open_groups)
            groups, layer = {}, self._loaded.base
            for group in keys.CELL_GROUPS:
                if group in loaded_options:
                    groups[group], option_layer = loaded_options[group]
                    layer += option_layer
            layer += self.grid.set
            merged = _LayeredConfig(_BaseConfig({}, self._defaults, (), Layer(), environ), [layer], {})
            self.base_configs[cache_key] = _BaseConfig(
                groups, merged.resolver.config, merged.deferred, layer, environ
            )
        return self.base_configs[cache_key]

    def _load_options(
        self, options: Mapping[str, str | None], choices: Mapping[str, Assignment], open_groups: Sequence[str]
    ) -> dict[str, tuple[str, Layer]]:
        """Return the name and the layer of each group's option, and of the options that those choose."""
        decided = set(options).difference(open_groups)
        queue = [(group, name, choices[group].node) for group, name in options.items() if name is not None]
        loaded_options = {}
        for group, name, node in queue:
            layer = self._loaded.repository.option(group, name, node)
            loaded_options[group] = (name, layer)
            for other_group, choice in layer.choices.items():
                if other_group not in decided and (
                    option := Resolver({}, {}, self._loaded.environ).resolve(choice.value)
                ):
                    decided.add(other_group)
                    queue.append((other_group, option, choice.node))
        return loaded_options


def _get_path(config: Any, path: Sequence[str]) -> Any:
    for part in written_path(config, path):
        config = config.get(part) if type(config) is dict else None
    return config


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
