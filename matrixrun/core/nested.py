"""Reads values from nested mappings and lists."""

from collections.abc import Iterable, Mapping
from typing import Any


def value_at(value: Any, path: Iterable[str]) -> Any:
    """Return what a path of names and list indices leads to, or None if there is nothing."""
    for part in path:
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        elif isinstance(value, (dict, Mapping)):  # `dict` is listed because that check is much faster.
            value = value.get(part)
        else:
            return None
    return value
