"""Evaluates the conditions of `when`, `exclude` and `--only` against a cell's values."""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Final

from matrixrun.core import engine_spelling
from matrixrun.core.pytest_marks import MARKS
from matrixrun.core.quantity import parse_duration, parse_size

UNKNOWN: Final = object()
"""The value of a hardware key before the cell has been placed."""

_COMPARISON = re.compile(r"\s*(>=|<=|!=|==|>|<)\s*(.*?)\s*", re.DOTALL)
_RELEASE = re.compile(r"v?(\d{1,20}(?:\.\d{1,20})*)(?:[.+-]?[a-z][\w.+]*|\+[\w.]+)?")
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


def matches(when: Sequence[Mapping[str, Any]], get_value: Callable[[str], Any]) -> bool | None:
    """Return whether all keys of any one mapping match, or None if that depends on an UNKNOWN value."""
    result: bool | None = not when
    for conditions in when:
        certain = True
        for key, expected in conditions.items():
            actual = get_value(key)
            if actual is UNKNOWN:
                certain = False
            elif not value_matches(key, expected, actual):
                break
        else:
            if certain:
                return True
            result = None
    return result


def value_matches(key: str, expected: Any, actual: Any) -> bool:
    """Return whether a value meets one condition: a literal, a list (any of), comparisons or a glob."""
    if key == "parallel.replicas" and isinstance(actual, Mapping):
        actual = actual.get("max")
    elif "." not in key and isinstance(actual, Mapping):
        actual = None  # A group for which no option was chosen.
    elif key.rpartition(".")[0] == MARKS and not isinstance(expected, list | tuple):
        # A mark is true if the test has it. Otherwise it is unset, and also false.
        actual = True if actual else False if expected is False else None
    elif key.startswith(engine_spelling.PREFIX) and not isinstance(expected, list | tuple):
        expected = engine_spelling.condition_value(key, expected)
    if isinstance(expected, list | tuple):
        return expected == actual or any(value_matches(key, option, actual) for option in expected)
    if not isinstance(expected, str):
        return _equals_literal(expected, actual)
    # An exact match comes first, so that an axis value such as "<image>" or "a[0]" can be named.
    if expected == actual:
        return True
    if found := parse_comparisons(expected):
        return all(_compare(key, op, operand, actual) for op, operand in found)
    return _matches_text(key, expected, actual)


@functools.lru_cache(maxsize=4096)
def parse_comparisons(text: str) -> tuple[tuple[str, str], ...]:
    """Split ">=2" or ">=2,<8" into operators and operands. Return nothing if the text is no comparison."""
    parts = [_COMPARISON.fullmatch(part) for part in text.split(",")]
    if not all(parts):
        parts = [_COMPARISON.fullmatch(text)]
    return tuple((part[1], part[2]) for part in parts if part)


@functools.lru_cache(maxsize=4096)
def parse_amount(text: str) -> float | None:
    """Parse a number, a duration in seconds or a size in bytes. `10m` is minutes and `10M` is a size."""
    try:
        return float(text)
    except ValueError:
        duration = parse_duration(text)
        return parse_size(text) if duration is None else duration


def parse_version(text: str) -> tuple[int, ...] | None:
    """Parse a version into its numbers, without trailing zeros so that 2.8 and 2.8.0 are equal."""
    found = _RELEASE.fullmatch(text)
    if found is None:
        return None
    return tuple(int(part) for part in re.sub(r"(\.0+)+$", "", found[1]).split("."))


def is_kept_as_typed(key: str, text: str) -> bool:
    """Return whether the text looks like a number but stays text, as `2.10` and `010` do in vars and env."""
    return key.startswith(("vars.", "env.")) and bool(re.fullmatch(r"0\d+|\d+\.\d+0", text))


def is_glob(text: str) -> bool:
    return any(char in text for char in "*?[")


def _compare(key: str, op: str, operand: str, actual: Any) -> bool:
    """Apply one comparison: to amounts where both sides have one, and otherwise to versions."""
    if key.startswith(engine_spelling.PREFIX):
        number = engine_spelling.condition_value(key, operand)
        operand = str(number) if isinstance(number, int) else operand
    if op not in _ORDERINGS:
        same = operand == "null" if actual is None else _matches_text(key, operand, actual)
        return same == (op == "==")
    if isinstance(actual, bool) or not isinstance(actual, int | float | str):
        return False
    if not key.startswith(("environment.packages.", "environment.overlay.")):
        left, right = parse_amount(actual) if isinstance(actual, str) else actual, parse_amount(operand)
        if left is not None and right is not None:
            return _ORDERINGS[op](left, right)
    version, limit = parse_version(str(actual)), parse_version(operand)
    return version is not None and limit is not None and _ORDERINGS[op](version, limit)


def _matches_text(key: str, text: str, actual: Any) -> bool:
    """Return whether a value equals the text, matches it as a glob, or is the amount that it spells."""
    if isinstance(actual, bool):
        return fnmatchcase(str(actual).lower(), text.lower())
    if not isinstance(actual, str | int | float):
        return False
    if is_glob(text):
        return text == actual or fnmatchcase(str(actual), text)
    if isinstance(actual, str) and key != "gpu.capability":
        return text == actual
    if is_kept_as_typed(key, text):
        return False
    return (wanted := parse_amount(text)) is not None and _equals_literal(wanted, actual)


def _equals_literal(expected: Any, actual: Any) -> bool:
    if isinstance(actual, str) and isinstance(expected, bool):
        return actual.lower() == str(expected).lower()
    if isinstance(actual, str) and isinstance(expected, int | float):
        # The text "2.10" is not the number 2.1, but "9.0" is 9.
        return actual == str(expected) or actual == f"{expected}.0"
    return isinstance(expected, bool) == isinstance(actual, bool) and bool(expected == actual)
