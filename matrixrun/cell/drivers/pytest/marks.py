"""Reads tests' marks: as JSON for `pytest.marks`, and for the dependencies between tests."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pytest

_DEPENDENCY_SKIP = re.compile(r".* depends on (.+)")
_MAX_DEPTH = 8


def marks_of(item: pytest.Item) -> dict[str, dict[str, Any]]:
    """Return each mark's keyword arguments, with the others under `args`. The closest of a name counts."""
    marks: dict[str, dict[str, Any]] = {}
    for mark in item.iter_markers():
        if mark.name == "parametrize":  # Every test would repeat the values of all the others.
            marks.setdefault(mark.name, {"args": _to_json(mark.args[:1])})
        elif mark.name not in marks:
            marks[mark.name] = _to_json({**mark.kwargs, "args": mark.args})
    return marks


def _to_json(value: Any, depth: int = 0) -> Any:
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): _to_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and depth < _MAX_DEPTH:
        items = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return [_to_json(item, depth + 1) for item in items]
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def needs_earlier_tests(item: pytest.Item) -> bool:
    """Whether the test declares that its result depends on other tests of the same session."""
    imported = getattr(getattr(item, "module", None), "__dict__", {}).get("depends")
    return getattr(imported, "__module__", None) == "pytest_dependency" or any(
        mark.name == "incremental"
        or (mark.name == "dependency" and mark.kwargs.get("depends"))
        or (mark.name == "depends" and mark.kwargs.get("on"))
        or (mark.name == "order" and (mark.kwargs.get("after") or mark.kwargs.get("before")))
        for mark in item.iter_markers()
    )


def missed_dependency(item: pytest.Item, skip_reason: str, others: Iterable[pytest.Item]) -> str | None:
    """Return the test among `others` for whose absence pytest-dependency has skipped this one, if any."""
    mark, match = item.get_closest_marker("dependency"), _DEPENDENCY_SKIP.fullmatch(skip_reason)
    if not match or not needs_earlier_tests(item):
        return None
    if mark and mark.kwargs.get("depends") and mark.kwargs.get("scope") not in ("session", "package"):
        others = [other for other in others if other.path == item.path]
    for other in others:
        names = [mark.kwargs.get("name") for mark in other.iter_markers("dependency")]
        if match[1] in (other.nodeid, *names):
            return other.nodeid
    return None
