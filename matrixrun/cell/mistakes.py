"""The error for an invalid config value, and validators that raise it. Drivers may use all of them.

Each validator takes the dotted config key, from which the runner finds the file and line, and a
description of the value for the message.
"""

from collections.abc import Iterable, Mapping
from typing import Any


class WorkloadError(ValueError):
    """An invalid value at a config key. For an unknown `name`, give the `known` ones to get a hint."""

    def __init__(self, key: str, problem: str, name: str = "", known: Iterable[str] = ()) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem, self.name, self.known = key, problem, name, tuple(known)


def texts_of(key: str, what: str, value: Any) -> tuple[str, ...]:
    """Return a string, or a list of them, as a tuple.

    An integer is accepted too. A float or a boolean is not, because YAML has lost how it was written.
    """
    if value is None:
        return ()
    values = value if isinstance(value, list) else [value]
    for item in values:
        if type(item) not in (str, int) or not str(item).strip():
            raise WorkloadError(key, f"{what} must be text, in quotes if need be, not {item!r}")
    return tuple(map(str, values))


def require_keys(key: str, what: str, value: Any, known: tuple[str, ...]) -> None:
    """Raise unless the value is a mapping whose keys are all among `known`."""
    if not isinstance(value, Mapping):
        raise WorkloadError(
            key, f"{what} must be a mapping with keys among {', '.join(known)}, not {value!r}"
        )
    for name in value:
        if name not in known:
            raise WorkloadError(key, f"{what} has the unknown key {name!r}", str(name), known)


def whole(key: str, name: str, value: Any, least: int = 1) -> int:
    """Return the value if it is an integer of at least `least`."""
    if type(value) is not int or value < least:
        raise WorkloadError(key, f"{name} must be a whole number from {least}, not {value!r}")
    return value
