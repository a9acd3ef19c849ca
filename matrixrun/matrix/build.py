"""Builds the cell at one point of a grid.

Configs are plain dicts that share all that they have in common, and what the groups and `set` give is
built once for each choice of groups. That keeps a cell at tens of microseconds and a few kilobytes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matrixrun.cell.driver import driver_traits
from matrixrun.config import keys
from matrixrun.config.interpolation import Deferred, Resolver
from matrixrun.config.layer import Assignment, Layer, keys_overlap
from matrixrun.config.load import LoadedConfig
from matrixrun.core.cell import UNSET, Cell, Config, assign_path
from matrixrun.core.settings import Device
from matrixrun.core.when import UNKNOWN, matches
from matrixrun.matrix.grid import AxisValue, Grid, Product
from matrixrun.matrix.ids import cell_id
from matrixrun.matrix.pytest_collection import AXIS, Collection
from matrixrun.matrix.suite_rules import SuiteRules

_NOTHING: Mapping[str, Any] = {}


@dataclass(frozen=True, slots=True)
class _Base:
    """A config up to and including `set`, for one choice of groups."""

    groups: Mapping[str, str]
    config: Config
    deferred: tuple[Assignment, ...]
    layer: Layer
    environ: Mapping[str, str]


class _View:
    """A base with further layers on top, resolved only as far as it is read."""

    __slots__ = ("base", "deferred", "resolver")

    def __init__(self, base: _Base, layers: Iterable[Layer], names: Mapping[str, Any]) -> None:
        config, deferred = base.config, base.deferred
        for layer in layers:
            for each in layer.values:
                config = assign_path(config, each.path, each.value)
                if type(each.value) is Deferred:
                    deferred += (each,)
        self.base, self.deferred, self.resolver = base, deferred, Resolver(config, names, base.environ)

    def value(self, key: str) -> Any:
        if key in keys.CELL_GROUPS:
            return self.base.groups.get(key)
        return UNKNOWN if key.startswith("gpu.") else self.resolver.get(key)

    def value_before_collection(self, key: str) -> Any:
        return UNKNOWN if key == AXIS else self.value(key)

    def resolved(self) -> Config:
        config = written = self.resolver.config
        for each in self.deferred:
            if _at(written, each.path) is each.value:
                value = self.resolver.resolve(each.value)
                is_entry = value is None and each.key.startswith(("env.", "environment.packages."))
                config = assign_path(config, each.path, UNSET if is_entry else value)
        return config if config["driver"] else {**config, "driver": self.resolver.get("driver")}


_Stack = tuple[_View, list[Layer], list[Layer], _View]


class Builder:
    def __init__(self, grid: Grid, request: LoadedConfig, device: Device, rulebook: SuiteRules) -> None:
        self.grid = grid
        self.request = request
        self.rulebook = rulebook
        self.collection = Collection(request.repository.cwd)
        self.defaults: Config = {"device": device}
        for key in keys.CELL_KEYS:
            self.defaults = assign_path(self.defaults, tuple(key.stem.split(".")), key.default)
        self.choices = {**request.base.choices, **grid.set.choices}
        self.bases: dict[tuple[Any, ...], _Base] = {}

    def cells(self, steps: Sequence[AxisValue], product: Product) -> list[Cell]:
        """One, or none if the point is excluded, or one for each test that pytest finds there."""
        stack = self._stack(steps)
        view, exclude = stack[-1], self.grid.exclude
        if driver_traits(view.resolver.get("driver")).collects_tests and view.resolver.get(AXIS) is None:
            if exclude and not product.included and matches(exclude, view.value_before_collection):
                return []
            tests = self.collection.steps(view.resolved(), self.place(steps, product, "pytest.tests"))
            return [cell for test in tests for cell in self.cells((*steps, test), product)]
        if exclude and not product.included and matches(exclude, view.value):
            return []
        return [self._cell(steps, product, stack)]

    def _cell(self, steps: Sequence[AxisValue], product: Product, stack: _Stack) -> Cell:
        plain, adjusts, pinned, view = stack
        names, config = view.resolver.names, view.resolved()
        identity = cell_id({step.name: step.term for step in steps})
        changes = (*view.base.layer.rules, *[each for layer in (*adjusts, *pinned) for each in layer.rules])
        known = [
            each
            for each in self.rulebook.under(changes)
            if each.rule.enabled and matches(each.rule.when, view.value) is not False
        ]
        patches = {
            each.rule.name: _difference(
                config, _View(view.base, [*adjusts, each.layer, *pinned], names).resolved()
            )
            for each in known
            if each.rule.action == "workaround"
        }
        # A filled cache would hide the fault of compiling that such a rule is about.
        if any(parsed.rule.kind == "compile" for parsed in known):
            stated = {value.key for layer in (view.base.layer, *adjusts, *pinned) for value in layer.values}
            config = config if "compile_cache" in stated else {**config, "compile_cache": "private"}
        return Cell(
            suite=self.grid.source.name,
            id=identity,
            axes={step.name: step.label for step in steps},
            config=config,
            groups=view.base.groups,
            rules=tuple([each.rule for each in known]),
            patches=patches or _NOTHING,
            adjusted=_adjusted(adjusts, plain, view) if adjusts else _NOTHING,
            included=product.included,
        )

    def place(self, steps: Sequence[AxisValue], product: Product, key: str) -> str:
        """Where the key got the value that it has at this point."""
        _, adjusts, pinned, view = self._stack(steps)
        written = [each for layer in (view.base.layer, *adjusts, *pinned) for each in layer.values]
        return next(
            (each.node.where for each in reversed(written) if keys_overlap(each.key, key)), product.where
        )

    def _stack(self, steps: Sequence[AxisValue]) -> _Stack:
        """The view that `adjust` is judged on, what it adds, what wins over it, and the view with all."""
        names = {step.name: step.label for step in steps} | {"suite": self.grid.source.name}
        pinned = [*[step.layer for step in steps], self.grid.fixed]
        plain = self._view(pinned, names)
        adjusts = [each.layer for each in self.grid.adjust if matches(each.when, plain.value)]
        return plain, adjusts, pinned, self._view([*adjusts, *pinned], names) if adjusts else plain

    def _view(self, layers: Sequence[Layer], names: Mapping[str, Any]) -> _View:
        choices = self.choices
        for layer in layers:
            if layer.choices:
                choices = {**choices, **layer.choices}
        chosen = {group: each.value for group, each in choices.items() if group != "cluster"}
        if Deferred in map(type, chosen.values()):
            chosen = _View(self._base({}, choices), layers, names).resolver.resolve(chosen)
        return _View(self._base(chosen, choices), layers, names)

    def _base(self, chosen: Mapping[str, str | None], choices: Mapping[str, Assignment]) -> _Base:
        defaults = self.request.base.choices
        cleared = [
            group for group, each in choices.items() if each.value is None and each is not defaults.get(group)
        ]
        signature = (*chosen.items(), *cleared)
        if signature not in self.bases:
            layers = self._options(chosen, choices)
            ordered = [layers[group][1] for group in keys.CELL_GROUPS if group in layers]
            whole = sum([*ordered, self.grid.set], self.request.base)
            view = _View(_Base({}, self.defaults, (), Layer(), self.request.environ), [whole], {})
            groups = {group: layers[group][0] for group in keys.CELL_GROUPS if group in layers}
            self.bases[signature] = _Base(
                groups, view.resolver.config, view.deferred, whole, self.request.environ
            )
        return self.bases[signature]

    def _options(
        self, chosen: Mapping[str, str | None], choices: Mapping[str, Assignment]
    ) -> dict[str, tuple[str, Layer]]:
        """Each group's option, with what it sets. An option may choose for a group that was left open."""
        base = self.request.base.choices
        settled = {group for group in chosen if choices[group] is not base.get(group) or chosen[group]}
        waiting = [(group, name, choices[group].node) for group, name in chosen.items() if name is not None]
        found = {}
        for group, name, node in waiting:
            layer = self.request.repository.option(group, name, node)
            found[group] = (name, layer)
            for other, choice in layer.choices.items():
                if other not in settled and (option := Resolver({}, {}).resolve(choice.value)):
                    settled.add(other)
                    waiting.append((other, option, choice.node))
        return found


def _at(config: Any, path: Sequence[str]) -> Any:
    for part in path:
        config = config.get(part) if type(config) is dict else None
    return config


def _adjusted(layers: Sequence[Layer], before: _View, after: _View) -> dict[str, Any]:
    changed = {}
    for layer in layers:
        for group in layer.choices:
            if before.value(group) != after.value(group):
                changed[group] = after.value(group)
        for each in layer.values:
            if _at(before.resolver.config, each.path) != (value := _at(after.resolver.config, each.path)):
                changed[each.key] = after.resolver.resolve(value)
    return changed


def _difference(before: Config, after: Config, prefix: str = "") -> dict[str, Any]:
    changed: dict[str, Any] = {}
    for name, value in after.items():
        old = before.get(name, UNSET)
        if value is old or (value == old and type(value) is type(old)):
            continue
        if type(value) is type(old) is dict and old.keys() <= value.keys() and "." not in "".join(value):
            changed |= _difference(old, value, f"{prefix}{name}.")
        else:
            changed[prefix + name] = value
    return changed
