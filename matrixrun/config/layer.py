"""Turns nested or dotted keys, from a file or an argument, into typed assignments that can be merged."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matrixrun.config import keys
from matrixrun.config.interpolation import Deferred, is_deferred, is_mandatory
from matrixrun.config.project_keys import NO_PROJECT_KEYS, ProjectKeys
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import AS_TYPED, TEXT, ValueType
from matrixrun.config.yaml_reader import MAX_DEPTH
from matrixrun.core.cell import UNSET
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.errors import ConfigError

INDEX = re.compile(r"-?\d+", re.ASCII)
# The entries of these keys are axes with values, which name another cell.
SIBLING_KEYS = ("compare", "baseline")


@dataclass(frozen=True, slots=True, eq=False)
class Assignment:
    """One value for one dotted key. It is compared and hashed by identity, since the value may be a dict."""

    key: str
    path: tuple[str, ...]  # The key's parts. A part may contain a dot, as in `compare.parallel.tp`.
    value: Any  # JSON, Deferred or UNSET.
    node: SourceValue
    is_choice: bool = False  # Whether the key is a group. The value is then an option, or a tuple of them.
    optional: bool = False  # Whether a choice is dropped if its option does not exist.
    expected: SourceValue | None = None  # The value that `~key=value` requires.
    needs_earlier: bool = False  # Whether its effect may depend on the earlier value. See merge.py.

    @property
    def written(self) -> Any:
        """The value, with interpolations left unresolved."""
        if type(self.value) is Deferred:
            return AS_TYPED.read(self.node, self.key)
        if type(self.value) is tuple:
            return list(self.value)
        return None if self.value is UNSET else self.value


@dataclass(frozen=True, slots=True)
class Layer:
    """Everything that one source sets. In `a + b`, b takes precedence."""

    choices: Mapping[str, Assignment] = field(default_factory=dict)  # The chosen option of each group.
    values: tuple[Assignment, ...] = ()  # Keys of a cell.
    run: tuple[Assignment, ...] = ()  # Keys of the run.
    rules: tuple[Assignment, ...] = ()  # Changes to fields of rules.

    def __add__(self, later: "Layer") -> "Layer":
        choices = {**self.choices, **later.choices}
        return Layer(choices, self.values + later.values, self.run + later.run, self.rules + later.rules)

    def __iter__(self) -> Iterator[Assignment]:
        return iter((*self.choices.values(), *self.values, *self.run, *self.rules))

    @classmethod
    def from_assignments(cls, assignments: Iterable[Assignment]) -> "Layer":
        choices, values, run, rules = {}, [], [], []
        for assignment in assignments:
            if assignment.is_choice:
                choices[assignment.key] = assignment
            elif assignment.path[0] == "known_issues":
                rules.append(assignment)
            elif is_run_key(assignment.key):
                run.append(assignment)
            else:
                values.append(assignment)
        return cls(choices, tuple(values), tuple(run), tuple(rules))

    def require_cell_keys(self, place: str) -> "Layer":
        """Return this layer, which varies between cells. Fail if it sets a key of the whole run."""
        if assignment := self.run[0] if self.run else self.choices.get("cluster"):
            hint = "give it one value, in the suite's `set` or on the command line"
            assignment.node.fail(f"{assignment.key} is a key of the whole run, so it cannot be {place}", hint)
        return self


def read_layer(entries: Mapping[str, SourceValue], project: ProjectKeys = NO_PROJECT_KEYS) -> Layer:
    flat = flatten(entries)
    return Layer.from_assignments(
        _read_assignment(name, node, project) for name, node in flat.items() if not _is_empty(name, node)
    )


def flatten(entries: Mapping[str, SourceValue], whole: Collection[str] = ()) -> dict[str, SourceValue]:
    """Turn nested keys into dotted ones. The values of the keys in `whole` are not taken apart."""
    flat: dict[str, SourceValue] = {}
    overridable: set[str] = set()

    def walk(prefix: str, inner: Mapping[str, SourceValue], is_merged: bool) -> None:
        for part, node in inner.items():
            name = prefix + part
            if name not in whole and isinstance(node.value, dict) and _holds_keys(name, node.value):
                walk(f"{name}.", node.value, is_merged or node.is_merged)
                continue
            if name in flat and name not in overridable:
                node.fail(f"the key {name!r} is written twice", f"it is also at {flat[name].where}")
            flat[name] = node
            if is_merged or node.is_merged:
                overridable.add(name)
            else:
                overridable.discard(name)

    walk("", entries, False)
    if all(f"parallel.replicas.{bound}" in flat for bound in ("min", "max")):
        bounds = {bound: flat.pop(f"parallel.replicas.{bound}") for bound in ("min", "max")}
        flat["parallel.replicas"] = SourceValue(bounds, bounds["min"].where)
    return flat


def _holds_keys(name: str, inner: Mapping[str, SourceValue]) -> bool:
    """Return whether the mapping under this key holds further keys, rather than being one value."""
    if name.partition(".")[0] == "known_issues":
        return name.count(".") < 2
    if role_key := keys.split_role_key(name):
        return _holds_keys(role_key.inner, inner) if role_key.inner else bool(inner)
    key = keys.find(name)
    if name.partition(".")[0] == "hydra" or (key is None and "." not in name):
        return True
    if key and (key.stem in SIBLING_KEYS or _is_open_mapping(name)):
        return True
    # Inside a value such as a JSON schema, a dot is a part of a name and not a separator.
    return (key is None or key.is_nested) and bool(inner) and all(part and "." not in part for part in inner)


def _is_empty(name: str, node: SourceValue) -> bool:
    """Return whether this is a section that was left empty, such as `engine:`, and so sets nothing."""
    if (role_key := keys.split_role_key(name)) and role_key.inner:
        return _is_empty(role_key.inner, node)
    if name in keys.GROUPS or _is_open_mapping(name):
        return node.value == [] or (node.value is None and node.blank)
    return (name in keys.SECTIONS or name in ("known_issues", "hydra")) and node.value in (None, [])


def _is_open_mapping(name: str) -> bool:
    return name in keys.KEYS and keys.KEYS[name].default == {}


def _read_assignment(name: str, node: SourceValue, project: ProjectKeys) -> Assignment:
    """Check a dotted key, and read its value with the key's type."""
    path = tuple(name.split("."))
    if len(path) > MAX_DEPTH:
        node.fail(f"the key is nested deeper than the limit of {MAX_DEPTH} levels")
    if path[0] == "known_issues" or is_hydra_key(name):
        return Assignment(name, path, AS_TYPED.read(node, name), node)
    if project.is_group(name) and (node.value is not None or name not in keys.KEYS or name in keys.GROUPS):
        return Assignment(name, path, read_value(name, node, _OPTION), node, is_choice=True)
    key = require_key(name, node.where, project, ("suite", "case"))
    role_key = keys.split_role_key(name)
    if role_key and not role_key.inner and node.value is None and not node.blank:
        return Assignment(name, path, UNSET, node)
    if _is_open_mapping(name) or (role_key and (not role_key.inner or _is_open_mapping(role_key.inner))):
        node.entries(name)  # Fails unless the value is a mapping.
        return Assignment(name, path, {}, node)
    if not key.is_open or key.is_nested or name == key.stem:
        value = read_value(name, node, key.type)
        return Assignment(name, path, value, node, needs_earlier=_has_index(path) or is_mandatory(node))
    entry = name.removeprefix(f"{key.stem}.")
    if key.stem.rpartition(".")[2] == "env" and re.search(r"[=\s\0]", entry):
        node.fail(f"{entry!r} cannot be the name of an environment variable", "write NAME: value")
    if key.stem in SIBLING_KEYS:
        if node.blank:
            node.fail(f"{name} has no baseline value", f"write, for example, {key.stem}: {{parallel.tp: 1}}")
        # A baseline is read as a value of its axis, so null is a value here and not a removal.
        value = _read_assignment(entry, node, project).written if is_key(entry) else TEXT.read(node, name)
    else:
        # A role keeps its null, which removes the cell's entry when the two are merged.
        value = UNSET if node.value is None and not role_key else read_value(name, node, key.type)
    return Assignment(name, _split_key(name, key), value, node)


def _split_key(name: str, key: keys.Key) -> tuple[str, ...]:
    return tuple(name.split(".", -1 if key.is_nested else key.name.count(".")))


def _read_option(node: SourceValue, key: str) -> str | tuple[str, ...] | None:
    if isinstance(node.value, list):
        return tuple(TEXT.read(item, f"each option of {key}") for item in node.value)
    return None if node.value is None else TEXT.read(node, key)


_OPTION = ValueType(_read_option, {})


def _has_index(path: Sequence[str]) -> bool:
    return any(map(INDEX.fullmatch, path[1:]))


def list_key(name: str) -> str:
    """Return the key of the list that a dotted name is an element of, or else the name itself."""
    return re.split(rf"\.{INDEX.pattern}(?:\.|$)", name)[0]


def require_key(name: str, where: str, project: ProjectKeys, extra_names: tuple[str, ...] = ()) -> keys.Key:
    """Return the built-in key or the project's that a name is a part of. It may name an element of a list."""
    if keys.find(name) is None:
        whole = list_key(name)
        if keys.find(whole) and not is_run_key(name):
            return keys.Key(f"{whole}.**", AS_TYPED, None, "")
        if own := project.find(name):
            return own
        if re.match(r"[\w-]+[/@]", name):
            group = name.partition("@")[0]
            raise ConfigError(where, f"there is no group {group!r}", f"its options would be in conf/{group}/")
        rest = "".join(name.partition(".")[1:])
        extra_names += tuple(group + rest for group in project.list_groups() if project.find(group))
    return keys.require(name, where, extra_names)


def read_value(name: str, node: SourceValue, value_type: ValueType) -> Any:
    if is_deferred(node) or (is_mandatory(node) and not name.startswith("workload.data")):
        return Deferred(node, name, value_type)
    return value_type.read(node, name)


def is_key(name: str) -> bool:
    """Return whether the name is meant as a config key, valid or not, rather than as a paired axis."""
    return "." in name or name in keys.ROOTS or name == "known_issues"


def is_hydra_key(name: str) -> bool:
    return name.startswith(("hydra.", "hydra/"))


def is_run_key(name: str) -> bool:
    return name.partition(".")[0] in keys.RUN_ROOTS or is_hydra_key(name)


def read_deletion(
    name: str, where: str, project: ProjectKeys = NO_PROJECT_KEYS, expected: SourceValue | None = None
) -> Layer:
    """Return the layer for `~name`, which clears a group's choice, resets a key or removes an entry."""
    node = SourceValue(None, where)
    if name.startswith("known_issues.") and name.count(".") == 1:
        return read_layer({f"{name}.enabled": SourceValue.from_json(False, where)})
    if name.startswith("known_issues.") or is_hydra_key(name):
        return read_layer({name: node})
    found = []
    if project.is_group(name):
        found.append(Assignment(name, (name,), None, node, is_choice=True, expected=expected))
        expected = None
    if not found or (name in keys.KEYS and name not in keys.GROUPS):
        key = require_key(name, where, project)
        path, value = _split_key(name, key), key.default if name in keys.KEYS else UNSET
        needs_earlier = expected is not None or _has_index(path)
        found.append(Assignment(name, path, value, node, expected=expected, needs_earlier=needs_earlier))
    return Layer.from_assignments(found)


def keys_overlap(one: str, other: str) -> bool:
    """Return whether two dotted keys are equal, or one is inside the other."""
    one, other = standard_key(one), standard_key(other)
    return one == other or one.startswith(f"{other}.") or other.startswith(f"{one}.")
