"""`pytest.marks`: the marks of a cell's tests, which conditions and interpolations can read."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Marks = Mapping[str, Mapping[str, Any]]  # The keyword arguments of each mark, and the others under "args".

MARKS = "pytest.marks"


def is_mark_key(key: str) -> bool:
    """Whether a dotted key names a mark, or one of a mark's arguments."""
    return key.startswith(f"{MARKS}.")


def merge_marks(tests: Sequence[Marks]) -> Marks:
    """Return the marks of a cell of several tests.

    A number is taken to be a need, such as for GPUs, so the largest counts. A mark without one counts only
    if all tests have it, or a condition on one slow test would exclude the others too.
    """
    merged = {}
    for name in dict.fromkeys(name for marks in tests for name in marks):
        values = [marks[name] for marks in tests if name in marks]
        if any(map(_has_number, values)):
            merged[name] = functools.reduce(_largest, values)
        elif values == [values[0]] * len(tests):
            merged[name] = values[0]
    return merged


def _has_number(mark: Mapping[str, Any]) -> bool:
    return any(map(_is_number, (*mark.values(), *mark["args"])))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _largest(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: _largest(first.get(name), second.get(name)) for name in {**first, **second}}
    if isinstance(first, list) and isinstance(second, list):
        return list(itertools.starmap(_largest, itertools.zip_longest(first, second)))
    if _is_number(first) and _is_number(second):
        return max(first, second)
    return second if first is None else first
