"""Keys and values in one spelling, whether they were nested or dotted, in a file or an argument."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from matrixrun.config import keys
from matrixrun.config.interpolation import Deferred, is_deferred, is_missing
from matrixrun.config.node import Node
from matrixrun.config.reader import MAX_DEPTH
from matrixrun.config.values import AS_TYPED, TEXT, Type, optional

UNSET: Final = object()
"""The value that takes a name out of an open mapping."""

_OPTION = optional(TEXT)


@dataclass(frozen=True, slots=True)
class Assignment:
    """`value` is JSON, Deferred or UNSET. `path` differs from the split key where a name holds a dot."""

    key: str
    path: tuple[str, ...]
    value: Any
    node: Node

    @property
    def written(self) -> Any:
        """The value, with interpolations left as they were written."""
        if type(self.value) is Deferred:
            return AS_TYPED.read(self.node, self.key)
        return None if self.value is UNSET else self.value


@dataclass(frozen=True, slots=True)
class Layer:
    """What one source sets, later over earlier: groups' options, keys of a cell and of a run, and rules."""

    choices: Mapping[str, Assignment] = field(default_factory=dict)
    values: tuple[Assignment, ...] = ()
    run: tuple[Assignment, ...] = ()
    rules: tuple[Assignment, ...] = ()

    def __add__(self, later: "Layer") -> "Layer":
        choices = {**self.choices, **later.choices}
        return Layer(choices, self.values + later.values, self.run + later.run, self.rules + later.rules)

    def __iter__(self) -> Iterator[Assignment]:
        return iter((*self.choices.values(), *self.values, *self.run, *self.rules))

    @classmethod
    def of(cls, assignments: Iterable[Assignment]) -> "Layer":
        choices, values, run, rules = {}, [], [], []
        for each in assignments:
            if each.key in keys.GROUPS:
                choices[each.key] = each
            elif each.path[0] == "known_issues":
                rules.append(each)
            elif each.path[0] in keys.RUN_ROOTS:
                run.append(each)
            else:
                values.append(each)
        return cls(choices, tuple(values), tuple(run), tuple(rules))

    def for_cells(self, place: str) -> "Layer":
        """This layer, which differs from cell to cell and so cannot hold a key of the run."""
        if each := self.run[0] if self.run else self.choices.get("cluster"):
            hint = "give it one value, in the suite's `set` or on the command line"
            each.node.fail(f"{each.key} is a key of the whole run, so it cannot be {place}", hint)
        return self


def read_layer(entries: Mapping[str, Node]) -> Layer:
    found = (assignment(name, node) for name, node in flatten(entries).items() if not _is_empty(name, node))
    return Layer.of(found)


def flatten(entries: Mapping[str, Node], whole: Collection[str] = ()) -> dict[str, Node]:
    """Dotted keys for nested ones. The values of the keys in `whole` are not taken apart."""
    flat: dict[str, Node] = {}
    overridable: set[str] = set()

    def walk(prefix: str, inner: Mapping[str, Node], merged: bool) -> None:
        for part, node in inner.items():
            name = prefix + part
            if name not in whole and isinstance(node.value, dict) and _opens(name, node.value):
                walk(f"{name}.", node.value, merged or node.merged)
                continue
            if name in flat and name not in overridable:
                node.fail(f"the key {name!r} is written twice", f"it is also at {flat[name].where}")
            flat[name] = node
            (overridable.add if merged or node.merged else overridable.discard)(name)

    walk("", entries, False)
    if all(f"parallel.replicas.{bound}" in flat for bound in ("min", "max")):
        bounds = {bound: flat.pop(f"parallel.replicas.{bound}") for bound in ("min", "max")}
        flat["parallel.replicas"] = Node(bounds, bounds["min"].where)
    return flat


def _opens(name: str, inner: Mapping[str, Node]) -> bool:
    """Whether the mapping under this key holds further keys, and is not itself a value."""
    if name.partition(".")[0] == "known_issues":
        return name.count(".") < 2
    key = keys.find(name)
    if key is None or key.stem == "compare":
        return True
    if name == key.stem and key.default == {}:
        return True
    # Inside a value, such as a JSON schema, a dot belongs to its name.
    return key.nests and bool(inner) and all(part and "." not in part for part in inner)


def _is_empty(name: str, node: Node) -> bool:
    if name in keys.GROUPS or _is_open_mapping(name):
        return node.value == [] or (node.value is None and node.blank)
    return (name in keys.SECTIONS or name == "known_issues") and node.value in (None, [])


def _is_open_mapping(name: str) -> bool:
    return name in keys.KEYS and keys.KEYS[name].default == {}


def assignment(name: str, node: Node) -> Assignment:
    path = tuple(name.split("."))
    if len(path) > MAX_DEPTH:
        node.fail(f"the key is nested deeper than the limit of {MAX_DEPTH} levels")
    if path[0] == "known_issues":
        return Assignment(name, path, AS_TYPED.read(node, name), node)
    if name in keys.GROUPS:
        if isinstance(node.value, list):
            node.fail(f"{name} takes one option", "several make an axis: put the key under `matrix`")
        return Assignment(name, path, _value(name, node, _OPTION), node)
    key = keys.require(name, node.where, ("suite", "case"))
    if _is_open_mapping(name):
        node.entries(name)
        return Assignment(name, path, {}, node)
    if not key.is_open or key.nests:
        return Assignment(name, path, _value(name, node, key.type), node)
    entry = name.removeprefix(f"{key.stem}.")
    if key.stem == "env" and re.search(r"[=\s\0]", entry):
        node.fail(f"{entry!r} cannot be the name of an environment variable", "write NAME: value")
    if key.stem == "compare" and node.blank:
        node.fail(f"{name} has no baseline value", "write, for example, compare: {parallel.tp: 1}")
    # A baseline is a value of its axis, and null is one too.
    if key.stem == "compare":
        value = assignment(entry, node).written if is_key(entry) else TEXT.read(node, name)
    else:
        value = UNSET if node.value is None else _value(name, node, key.type)
    return Assignment(name, _path(name, key), value, node)


def _path(name: str, key: keys.Key) -> tuple[str, ...]:
    return tuple(name.split(".", -1 if key.nests else key.name.count(".")))


def _value(name: str, node: Node, type: Type) -> Any:
    if is_deferred(node) or (is_missing(node) and not name.startswith("workload.data")):
        return Deferred(node, name, type)
    return type.read(node, name)


def is_key(name: str) -> bool:
    """Whether it is meant as a config key, rightly or not, and so is not the name of a paired axis."""
    return "." in name or name in keys.ROOTS or name == "known_issues"


def deletion(name: str, where: str) -> Layer:
    """What `~name` does: no option for a group, the default for a key, and no entry in an open mapping."""
    node = Node(None, where)
    if name.startswith("known_issues.") and name.count(".") == 1:
        return Layer.of([assignment(f"{name}.enabled", Node.of(False, where))])
    if name in keys.GROUPS or name.startswith("known_issues."):
        return Layer.of([assignment(name, node)])
    key = keys.require(name, where)
    return Layer.of([Assignment(name, _path(name, key), key.default if name == key.stem else UNSET, node)])


def put(config: Mapping[str, Any], path: tuple[str, ...], value: Any) -> dict[str, Any]:
    """A copy with one value set, sharing all that is unchanged."""
    copy = dict(config)
    if len(path) > 1:
        inner = copy.get(path[0])
        if type(inner) is dict or value is not UNSET:
            copy[path[0]] = put(inner if type(inner) is dict else {}, path[1:], value)
    elif value is UNSET:
        copy.pop(path[0], None)
    else:
        copy[path[0]] = value
    return copy


def overlap(one: str, other: str) -> bool:
    return one == other or one.startswith(f"{other}.") or other.startswith(f"{one}.")
