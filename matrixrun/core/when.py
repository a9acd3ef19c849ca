"""The one grammar of `when`, `exclude` and `--only`: does a cell have these values?"""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Final

from matrixrun.core.quantity import parse_duration, parse_size

UNKNOWN: Final = object()
"""The value of a hardware key before the cell has been placed."""

_COMPARISON = re.compile(r"\s*(>=|<=|!=|==|>|<)\s*(.*?)\s*", re.DOTALL)
_RELEASE = re.compile(r"v?(\d{1,20}(?:\.\d{1,20})*)(?:[.+-]?[a-z][\w.+]*|\+[\w.]+)?")
_ORDER: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


def matches(when: Sequence[Mapping[str, Any]], value_of: Callable[[str], Any]) -> bool | None:
    """Whether all keys of any one mapping match. None if that hangs on an UNKNOWN value."""
    result: bool | None = not when
    for conditions in when:
        certain = True
        for key, expected in conditions.items():
            actual = value_of(key)
            if actual is UNKNOWN:
                certain = False
            elif not accepts(key, expected, actual):
                break
        else:
            if certain:
                return True
            result = None
    return result


def accepts(key: str, expected: Any, actual: Any) -> bool:
    """`expected` is a literal, a list (any of), comparisons or a glob."""
    if key == "parallel.replicas" and isinstance(actual, Mapping):
        actual = actual.get("max")
    elif "." not in key and isinstance(actual, Mapping):
        actual = None  # A group for which no option was chosen.
    if isinstance(expected, list | tuple):
        return expected == actual or any(accepts(key, each, actual) for each in expected)
    if not isinstance(expected, str):
        return _same(expected, actual)
    # Text that is exactly the value wins, so an axis value such as "<image>" or "a[0]" can be named.
    if expected == actual:
        return True
    if found := comparisons(expected):
        return all(_compare(key, sign, operand, actual) for sign, operand in found)
    return _like(key, expected, actual)


@functools.lru_cache(maxsize=4096)
def comparisons(text: str) -> tuple[tuple[str, str], ...]:
    """The signs and operands of ">=2" or ">=2,<8". Empty if the text is no comparison."""
    parts = [_COMPARISON.fullmatch(part) for part in text.split(",")]
    if not all(parts):
        parts = [_COMPARISON.fullmatch(text)]
    return tuple((part[1], part[2]) for part in parts if part)


@functools.lru_cache(maxsize=4096)
def amount(text: str) -> float | None:
    """A number, a duration in seconds or a size in bytes. `10m` is minutes and `10M` a size."""
    try:
        return float(text)
    except ValueError:
        duration = parse_duration(text)
        return parse_size(text) if duration is None else duration


def release(text: str) -> tuple[int, ...] | None:
    """The numbers of a version, less trailing zeros so that 2.8 and 2.8.0 are equal."""
    found = _RELEASE.fullmatch(text)
    if found is None:
        return None
    return tuple(int(part) for part in re.sub(r"(\.0+)+$", "", found[1]).split("."))


def is_kept_as_typed(key: str, text: str) -> bool:
    """Whether this looks like a number and yet is text, as `2.10` and `010` are among a user's own values."""
    return key.startswith(("vars.", "env.")) and bool(re.fullmatch(r"0\d+|\d+\.\d+0", text))


def is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def _compare(key: str, sign: str, operand: str, actual: Any) -> bool:
    if sign not in _ORDER:
        same = operand == "null" if actual is None else _like(key, operand, actual)
        return same == (sign == "==")
    if isinstance(actual, bool) or not isinstance(actual, int | float | str):
        return False
    if not key.startswith("environment.packages."):
        left, right = amount(actual) if isinstance(actual, str) else actual, amount(operand)
        if left is not None and right is not None:
            return _ORDER[sign](left, right)
    have, want = release(str(actual)), release(operand)
    return have is not None and want is not None and _ORDER[sign](have, want)


def _like(key: str, text: str, actual: Any) -> bool:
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
    return (wanted := amount(text)) is not None and _same(wanted, actual)


def _same(expected: Any, actual: Any) -> bool:
    if isinstance(actual, str) and isinstance(expected, bool):
        return actual.lower() == str(expected).lower()
    if isinstance(actual, str) and isinstance(expected, int | float):
        # The text "2.10" is not the number 2.1, but "9.0" is 9.
        return actual == str(expected) or actual == f"{expected}.0"
    return isinstance(expected, bool) == isinstance(actual, bool) and bool(expected == actual)
