"""Mistakes in a workload, and the readers of values that find them."""

from collections.abc import Iterable, Mapping
from typing import Any


class WorkloadError(ValueError):
    """A mistake at a config key. If a name is at fault, `name` is it and `known` are the valid ones."""

    def __init__(self, key: str, problem: str, name: str = "", known: Iterable[str] = ()) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem, self.name, self.known = key, problem, name, tuple(known)


def texts_of(key: str, what: str, value: Any) -> tuple[str, ...]:
    """One text or several. A whole number counts; other YAML scalars have lost their spelling."""
    values = [] if value is None else value if isinstance(value, list) else [value]
    for each in values:
        if type(each) not in (str, int) or not str(each).strip():
            raise WorkloadError(key, f"{what} must be text, in quotes if need be, not {each!r}")
    return tuple(map(str, values))


def require_keys(key: str, what: str, value: Any, known: tuple[str, ...]) -> None:
    if not isinstance(value, Mapping):
        raise WorkloadError(
            key, f"{what} must be a mapping with keys among {', '.join(known)}, not {value!r}"
        )
    for name in value:
        if name not in known:
            raise WorkloadError(key, f"{what} has the unknown key {name!r}", str(name), known)


def whole(key: str, name: str, value: Any, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise WorkloadError(key, f"{name} must be a whole number from {least}, not {value!r}")
    return value
