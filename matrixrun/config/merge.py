"""Applies the assignments that depend on the earlier value: to a part of it, `???` and `~key=value`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from matrixrun.config import keys
from matrixrun.config.interpolation import Deferred, is_mandatory
from matrixrun.config.layer import INDEX, Assignment, read_value
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import AS_TYPED
from matrixrun.core.cell import UNSET, Config
from matrixrun.core.engine_spelling import written_path
from matrixrun.core.errors import ConfigError


def settle(assignment: Assignment, config: Config, get: Callable[[str], Any]) -> list[Assignment]:
    """Return the plain assignments that this one amounts to. `get` returns a resolved value of the config."""
    key, path, node = assignment.key, assignment.path, assignment.node
    declared = keys.find(key)
    if assignment.expected and not _is_equal(get(key), assignment.expected, key):
        node.fail(f"{key} has another value, so it is not deleted", f"to delete it anyway, write ~{key}")
    found: Any = config
    copies = []
    for depth, part in enumerate(written_path(config, path)):
        if type(found) is Deferred and not isinstance(found.node.value, list):
            # As in OmegaConf, a change to a part of `${other}` applies to a copy of what that is by now.
            with contextlib.suppress(ConfigError):
                copies.append(Assignment(found.key, path[:depth], get(found.key), found.node))
                found = copies[-1].value
        if type(found) in (list, Deferred) and INDEX.fullmatch(part):
            return [*copies, _assign_element(assignment, found, depth)]
        found = found.get(part, UNSET) if type(found) is dict else UNSET
    if declared is None and path[0] in keys.ROOTS:
        node.fail(f"{key} is an element of a list, but there is no such list")
    # As in OmegaConf, `???` asks for a value and does not discard one.
    is_request = type(assignment.value) is Deferred and is_mandatory(node)
    has_value = found is not UNSET and not (declared and key == declared.stem and found == declared.default)
    return [] if is_request and has_value else [*copies, assignment]


def _is_equal(value: Any, expected: SourceValue, key: str) -> bool:
    if value in (expected.value, AS_TYPED.read(expected, key)):
        return True
    declared = keys.find(key)
    return declared is not None and value == declared.type.read(expected, key)


def _assign_element(assignment: Assignment, earlier: Any, depth: int) -> Assignment:
    """Return an assignment of the whole list, so that the list's type reads the new element."""
    path, where = assignment.path[:depth], assignment.node.where
    key = ".".join(path)
    whole = earlier.node if type(earlier) is Deferred else SourceValue.from_json(earlier, where)
    edited = _edit(whole, key, assignment.path[depth:], assignment)
    declared = keys.find(key)
    return Assignment(key, path, read_value(key, edited, declared.type if declared else AS_TYPED), edited)


def _edit(node: SourceValue, key: str, path: Sequence[str], assignment: Assignment) -> SourceValue:
    part, *rest = path
    inner: Any
    if isinstance(node.value, list):
        if not (INDEX.fullmatch(part) and -len(node.value) <= int(part) < len(node.value)):
            assignment.node.fail(f"{key} has no element {part}", f"it has {len(node.value)}, counted from 0")
        inner, position = list(node.value), int(part)
    elif isinstance(node.value, dict):
        if part not in node.value and assignment.value is UNSET:
            assignment.node.fail(f"nothing sets {assignment.key}")
        inner, position = {**node.value}, part  # type: ignore[assignment]
        inner.setdefault(part, SourceValue({}, node.where))
    else:
        assignment.node.fail(f"{key} is {node.display}, which has no elements", f"set {key} as a whole")
    if rest:
        inner[position] = _edit(inner[position], f"{key}.{part}", rest, assignment)
    elif assignment.value is UNSET:
        del inner[position]
    else:
        inner[position] = assignment.node
    return dataclasses.replace(node, value=inner, where=assignment.node.where)
