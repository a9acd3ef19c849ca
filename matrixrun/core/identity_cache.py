"""A cache that is keyed by object identity."""

from collections.abc import Callable
from typing import Generic, TypeVar

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class IdentityCache(Generic[_Argument, _Result]):
    """Calls a function once for each object, which must not be changed afterwards.

    The cells of a matrix share most sections of their configs. Those are dicts, which `functools.cache`
    cannot hash, and serializing them for every cell would take longer than the rest of a plan.
    """

    def __init__(self, function: Callable[[_Argument], _Result]) -> None:
        self._function = function
        # Each entry keeps its argument alive, so that no other object can be given the same id.
        self._entries: dict[int, tuple[_Argument, _Result]] = {}

    def __call__(self, argument: _Argument) -> _Result:
        entry = self._entries.get(id(argument))
        if entry is None:
            entry = self._entries[id(argument)] = argument, self._function(argument)
        return entry[1]
