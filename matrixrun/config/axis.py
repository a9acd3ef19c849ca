"""Reads the axes of a matrix. An axis is a key with several values, or a named set of keys (paired)."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from matrixrun.config import keys
from matrixrun.config.layer import Layer, flatten, is_key, read_layer
from matrixrun.config.project_keys import ProjectKeys
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.config.value_types import AS_TYPED
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.errors import ConfigError
from matrixrun.core.quantity import parse_size

MAX_CELLS = 500_000
_SWEEP_SYNTAX = re.compile(r",|^(range|choice|glob)\(")


@dataclass(frozen=True, slots=True)
class Option:
    """One value of an axis."""

    label: Any  # What ids and reports show.
    layer: Layer  # What the value sets.


@dataclass(frozen=True)
class Axis:
    """One dimension of a matrix."""

    name: str
    options: tuple[Option, ...]
    where: str
    paired: bool = False


def read_axes(entries: Mapping[str, SourceValue], project: ProjectKeys) -> dict[str, Axis]:
    """Read the mapping under `matrix`."""
    paired = {name for name, node in entries.items() if _is_paired(name, node)}
    flat = flatten(entries, whole=paired)
    # Overrides may still shrink a large product, so fail early only if the values are too many to read.
    if sum(len(node.items()) for node in flat.values()) > MAX_CELLS:
        lengths = {name: len(node.items()) for name, node in flat.items()}
        require_within_limit(lengths, next(iter(flat.values())).where)
    axes = {}
    for name, node in flat.items():
        if isinstance(node.value, Unquoted) and _SWEEP_SYNTAX.search(node.value) and "${" not in node.value:
            hint = "write a list in brackets, or quote the text"
            node.fail(f"the axis {name} has the single value {node.display}", hint)
        if name in ("suite", "case"):
            node.fail(f"{name} cannot be written as an axis", "use `cases`, or suite=a,b with -m")
        if name in paired:
            options = tuple(
                _read_paired_option(name, label, values, project) for label, values in node.value.items()
            )
        elif not is_key(name) and any(isinstance(item.value, dict) for item in node.items()):
            if name in ("include", "exclude", "adjust"):
                node.fail(f"{name} is not an axis", "put it beside `matrix`, and not inside it")
            hint = f"write {name}: {{wide: {{parallel.tp: 4}}, deep: {{parallel.pp: 4}}}}"
            node.fail(f"{name} is not a config key, and a paired axis needs a name for each value", hint)
        else:
            options = read_options(name, node.items(), project)
        if not options:
            hint = "list some, or remove it; [null] leaves the key unset"
            node.fail(f"the axis {name} has no values", hint)
        axes[name] = Axis(name, options, node.where, name in paired)
    return axes


def _is_paired(name: str, node: SourceValue) -> bool:
    if is_key(name) or not isinstance(node.value, dict):
        return False
    values = [item.value for item in node.value.values()]
    if not any(isinstance(value, dict) for value in values):
        return False
    if not re.fullmatch(r"[\w-]+", name):
        node.fail(f"{name!r} cannot be the name of an axis", "use letters, digits, _ and -")
    return True


def _read_paired_option(name: str, label: str, node: SourceValue, project: ProjectKeys) -> Option:
    return Option(label, read_layer(node.entries(f"{name}.{label}"), project).require_cell_keys("an axis"))


def read_options(name: str, nodes: Iterable[SourceValue], project: ProjectKeys) -> tuple[Option, ...]:
    options = []
    for node in nodes:
        if node.blank and node.value is None:
            node.fail(f"a value of the axis {name} is empty", "remove it, or write null")
        option = read_option(name, node, project)
        option.layer.require_cell_keys("an axis")
        options.append(option)
    return tuple(options)


def read_option(name: str, node: SourceValue, project: ProjectKeys) -> Option:
    layer = read_layer({name: node}, project)
    direct = next((assignment for assignment in layer if assignment.key == name), None)
    if direct is None:
        return Option(AS_TYPED.read(node, name), layer)
    if type(direct.value) is int and name.endswith(("memory", "weights")) and parse_size(node.value):
        return Option(_size_label(direct.value), layer)
    return Option(direct.written, layer)


def _size_label(size: int) -> str:
    """Spell a size in one way, so that `20GB`, `20 GiB` and `20Gi` give the same cell id."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        text = f"{size / 2**power:g}{unit}"
        if size >= 2**power and parse_size(text) == size:
            return text
    return f"{size}B"


def require_within_limit(lengths: Mapping[str, int], where: str, earlier_cells: int = 0) -> int:
    """Return `earlier_cells` plus the product of these axis lengths. Fail if that is over the limit."""
    total = math.prod(lengths.values()) + earlier_cells
    if total > MAX_CELLS:
        count = f"at least {min(total, 10**30):,}"
        shape = " × ".join([f"{length:,} {name}" for name, length in lengths.items() if length > 1][:20])
        problem = f"the matrix has {count} cells before `exclude`, and the limit is {MAX_CELLS:,}"
        raise ConfigError(where, problem, f"shorten an axis, or split it into cases: {shape}")
    return total


def replace_axes(axes: Mapping[str, Axis], later: Mapping[str, Axis]) -> dict[str, Axis]:
    """Merge two sets of axes. A later axis takes the place of an earlier one, however each is spelt."""
    by_key = {standard_key(name): axis for name, axis in (*axes.items(), *later.items())}
    return {axis.name: axis for axis in by_key.values()}


def require_disjoint_axes(axes: Iterable[Axis]) -> None:
    """Fail if two axes set the same key, since a cell's id would then show a value that it lacks."""
    owners: dict[str, Axis] = {}
    for axis in axes:
        for key in dict.fromkeys(assignment.key for option in axis.options for assignment in option.layer):
            other = owners.setdefault(standard_key(key), axis)
            if other is not axis:
                hint = f"choose among the values of {other.name} instead" if other.paired else None
                problem = f"{key} is already moved by the axis {other.name} at {other.where}"
                raise ConfigError(axis.where, problem, hint)


def is_text_axis(name: str) -> bool:
    """Return whether all values of this axis are text, so that an id can show `1` without quotes."""
    key = keys.find(name)
    return name in keys.GROUPS or not is_key(name) or (key is not None and key.type.is_text)
