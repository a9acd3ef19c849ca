"""A cell, and the suite that it comes from."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from matrixrun.core import engine_spelling
from matrixrun.core.baseline import GateBaseline
from matrixrun.core.nested import value_at
from matrixrun.core.rule import Rule

Config = Mapping[str, Any]
UNSET: Final = object()  # Assigning this removes an entry from an open mapping such as `env`.


@dataclass(frozen=True, kw_only=True)
class Suite:
    """The suite that some cells come from."""

    name: str
    file: str
    description: str = ""
    rules: tuple[Rule, ...] = ()  # In order of precedence, including the disabled ones.
    now: float | None = field(default=None, compare=False)  # The time that `${now:}` gave, if it was used.


@dataclass(frozen=True, kw_only=True, slots=True)
class Cell:
    """One fully resolved config: one point of a suite's matrix."""

    suite: str
    id: str
    axes: Mapping[str, Any]
    # Nested JSON with every key present, in seconds and bytes. Cells share parts of it, so never change it.
    # Workarounds are not applied, because only the node may know whether one is active.
    config: Config
    groups: Mapping[str, str] = field(default_factory=dict)  # The option chosen for each group.
    rules: tuple[Rule, ...] = ()  # The enabled rules whose `when` matches, or may match on some hardware.
    patches: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Workarounds' changes, by rule.
    adjusted: Mapping[str, Any] = field(default_factory=dict)
    included: bool = False
    baseline: str | None = None  # The key of the cell whose answers `compare` uses.
    inferred: tuple[str, ...] = ()  # The dotted keys whose values were read from the model's files.
    gate_baseline: GateBaseline | None = None
    # The values that may differ in the next run, by dotted key, with `${now:}` and the like left as written.
    volatile: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sibling(self) -> str | None:
        """The key of the cell whose metrics this one's are judged against."""
        return self.gate_baseline.cell if self.gate_baseline else None

    @property
    def baselines(self) -> list[str]:
        """The keys of the cells that must be in the run for this one to be judged."""
        return [key for key in (self.baseline, self.sibling) if key]

    @property
    def key(self) -> str:
        """The cell's unique name in a run. Two suites may have cells with the same `id`."""
        return f"{self.suite}:{self.id}"

    @property
    def folder(self) -> str:
        """The cell's folder within a run's, unique for any id, even on a case-insensitive file system."""
        readable = re.sub(r"[^A-Za-z0-9=]+", "-", self.key)[:80].strip("-")
        return f"cells/{readable}-{digest(self.key)[:10]}"

    def value(self, key: str) -> Any:
        """Return the value that `when` tests: a group's option name, a key's value, or None if unset."""
        if key == "suite":
            return self.suite
        if key in self.groups:
            return self.groups[key]
        # Conditions see only configured sizes, so that they match the same cells with and without a network.
        found = None if key in self.inferred else lookup(self.config, key)
        return self.axes.get(key) if found is None else found

    def config_with(self, workarounds: Iterable[str]) -> Config:
        """Return the config with these workarounds applied. If two set one key, the earlier wins."""
        config = self.config
        for name in reversed(list(workarounds)):
            for key, value in self.patches.get(name, {}).items():
                config = assign(config, key, value)
        return config


def lookup(config: Config, key: str) -> Any:
    if key.startswith(engine_spelling.PREFIX):
        return engine_spelling.argument_value(config.get("engine") or {}, key)
    return value_at(config, key.split("."))


def assign(config: Config, key: str, value: Any) -> Config:
    """Return a copy with one dotted key set."""
    return assign_path(config, key.split("."), value)


def assign_path(config: Config, path: Sequence[str], value: Any) -> dict[str, Any]:
    """Return a copy with one value set, or removed if it is UNSET. Unchanged parts are shared."""
    if path[0] == "engine" and len(path) > 1 and type(config.get("engine")) is dict:
        engine, inner_path = engine_spelling.prepare_assignment(config["engine"], path[1:])
        return {**config, "engine": _assign_path(engine, inner_path, value)}
    return _assign_path(config, path, value)


def _assign_path(config: Config, path: Sequence[str], value: Any) -> dict[str, Any]:
    copy = dict(config)
    if len(path) > 1:
        inner = copy.get(path[0])
        if type(inner) is dict or value is not UNSET:
            copy[path[0]] = _assign_path(inner if type(inner) is dict else {}, path[1:], value)
    elif value is UNSET:
        copy.pop(path[0], None)
    else:
        copy[path[0]] = value
    return copy


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
