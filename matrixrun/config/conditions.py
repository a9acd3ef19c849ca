"""Reads `when` conditions. A condition that a typo would keep from ever matching is an error."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from matrixrun.config import keys
from matrixrun.config.layer import require_key
from matrixrun.config.project_keys import NO_PROJECT_KEYS
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.config.value_types import ARGUMENT, AS_TYPED, COUNT, SIZE, TEXT, ValueType
from matrixrun.core.pytest_marks import is_mark_key
from matrixrun.core.when import is_glob, is_kept_as_typed, parse_amount, parse_comparisons, parse_version

When = tuple[Mapping[str, Any], ...]

HARDWARE_KEYS = {"gpu.name": TEXT, "gpu.capability": TEXT, "gpu.memory": SIZE}
_NAME_KEYS = ("suite", "case", *keys.CELL_GROUPS)  # Keys whose value is a name, such as an option's.
_MISSPELT_OPERATOR = re.compile(r"\s*(=[<>]|=(?!=)|~=|<>|[≥≤≠]|[“”‘’][<>!=])")


def read_when(node: SourceValue, is_axis: Callable[[str], bool], *, hardware: bool = False) -> When:
    """Read a `when`. `is_axis` recognises paired axes and a project's own keys. `hardware` allows `gpu.*`."""
    when = []
    for item in node.items():
        conditions: dict[str, Any] = {}
        for name, value in dotted_items(item.entries("a condition")):
            if name in conditions and not any(entry.is_merged for entry in item.value.values()):
                value.fail(f"the key {name!r} is written twice", 'for a range, write ">=2,<8"')
            if name in HARDWARE_KEYS and not hardware:
                hint = "use `device`, or a rule, which is evaluated on the cell's GPU"
                value.fail(f"{name} is not known until a cell is placed", hint)
            conditions[name] = read_condition(name, value, is_axis)
        if not conditions and isinstance(node.value, list):
            item.fail("an empty condition would match every cell", "remove the item")
        when.append(conditions)
    return tuple(conditions for conditions in when if conditions)


def dotted_items(entries: Mapping[str, SourceValue], prefix: str = "") -> list[tuple[str, SourceValue]]:
    """Flatten nested mappings into (dotted key, value) pairs, keeping duplicates."""
    found = []
    for name, node in entries.items():
        nested = isinstance(node.value, dict) and node.value
        found += dotted_items(node.value, f"{prefix}{name}.") if nested else [(prefix + name, node)]
    return found


def read_condition(
    name: str, node: SourceValue, is_axis: Callable[[str], bool], axes: Collection[str] = ()
) -> Any:
    """Read the value that one key must have. `axes` are suggested if the key is unknown."""
    return _read_expected(name, node, _key_type(name, node, is_axis, axes))


def _key_type(
    name: str, node: SourceValue, is_axis: Callable[[str], bool], axes: Collection[str]
) -> ValueType:
    if name in HARDWARE_KEYS:
        return HARDWARE_KEYS[name]
    if name in ("parallel.replicas.min", "parallel.replicas.max"):
        return COUNT
    if is_mark_key(name):
        return ARGUMENT
    if name.startswith("known_issues."):
        return AS_TYPED
    if name in _NAME_KEYS:
        return TEXT
    if keys.find(name) is None and is_axis(name):
        return AS_TYPED if "." in name.partition("@")[0] else TEXT
    key = require_key(name, node.where, NO_PROJECT_KEYS, (*_NAME_KEYS, *HARDWARE_KEYS, *axes))
    if key in keys.RUN_KEYS and name != "device":
        node.fail(f"{name} is a key of the run, and of those only `device` can be matched")
    return key.type


def _read_expected(name: str, node: SourceValue, value_type: ValueType) -> Any:
    if node.blank or node.value == []:
        node.fail(f"the value of {name} is empty", 'put a comparison in quotes (">2"); write null for unset')
    if node.value is None:
        return None
    if isinstance(node.value, list):
        return [_read_expected(name, item, value_type) for item in node.value]
    if isinstance(node.value, dict):
        return value_type.read(node, name)
    text = str(node.value)
    if found := parse_comparisons(text):
        for op, operand in found:
            _check_comparison(name, SourceValue(Unquoted(operand), node.where), op, value_type)
        return text
    if _MISSPELT_OPERATOR.match(text) and re.search(r"\d", text):
        node.fail(f"{text!r} is not a comparison", 'write >=, <=, >, <, != or ==, in plain quotes: ">=2"')
    if is_glob(text):
        return text
    return value_type.read(node, name)


def _check_comparison(name: str, operand: SourceValue, op: str, value_type: ValueType) -> None:
    """Fail unless the operand is something that this key can be compared with."""
    text = operand.value
    if not text:
        operand.fail(f"the comparison {op} for {name} has nothing to compare with")
    if op in ("==", "!="):
        if text != "null" and not is_glob(text) and value_type.schema:
            value_type.read(operand, name)
    elif name.endswith("memory") and value_type.schema:
        SIZE.read(operand, name)
    elif text.endswith(">"):
        return  # A token such as <image>, which matches as plain text.
    elif is_kept_as_typed(name, text) and "." in text:
        hint = f"write {op}{text}.0 for a version, or {op}{float(text)} for a number"
        operand.fail(f"{text} may be a version or a number", hint)
    elif parse_amount(text) is None and parse_version(text) is None:
        hint = "compare with a number, a size, a duration or a version"
        operand.fail(f"{name} cannot be compared with {text!r}", hint)
