"""Dataclasses to strict JSON and back, by their type hints, and one value as its changes from another."""

import contextlib
import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

UNCHANGED: Any = object()
_Reader = Callable[[Any], Any]


def dumps(value: Any) -> bytes:
    # Few values hold a NaN or a key with `$`, and the encoder alone is much quicker than `_plain`.
    with contextlib.suppress(ValueError):
        if '"$' not in (text := _encode(value)):
            return text.encode()
    return _encode(_plain(value)).encode()


def loads(line: bytes) -> Any:
    return json.loads(line, object_hook=_unescape if b'"$' in line else None)


def build(hint: Any, data: Any) -> Any:
    """The value of this type. Unknown fields are ignored and missing ones defaulted. Raises TypeError."""
    return _reader(hint)(data)


def fields_of(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in _names(value.__class__)}


def changes(old: Any, new: Any) -> Any:
    """What `apply` needs to make `new` of `old`: an object merges, `[x]` sets x, a scalar sets itself."""
    if old is new:
        return UNCHANGED
    # Key order is part of a mapping here: it is the order of the axes in every report.
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
        found = {
            key: change
            for key, value in new.items()
            if value is not old[key] and (change := changes(old[key], value)) is not UNCHANGED
        }
        return found or UNCHANGED
    # Equality alone takes 1, 1.0 and true for one value.
    if old == new and repr(old) == repr(new):
        return UNCHANGED
    return new if new is None or isinstance(new, str | int | float) else [new]


def apply(old: Any, change: Any) -> Any:
    """The result shares with `old` all that is unchanged, so that a large run reads into little memory."""
    if isinstance(change, dict):
        return {**old, **{key: apply(old[key], inner) for key, inner in change.items()}}
    return change[0] if isinstance(change, list) else change


def _items(value: Any) -> dict[str, Any]:
    return fields_of(value) if hasattr(value, "__dataclass_fields__") else dict(value)


_encode = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=_items
).encode


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return {
        "$" + key if isinstance(key, str) and key[:1] == "$" else key: _plain(item)
        for key, item in _items(value).items()
    }


def _unescape(data: dict[str, Any]) -> Any:
    if "$float" in data:
        return float(data["$float"])
    return {key.removeprefix("$"): value for key, value in data.items()}


@functools.cache
def _names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


@functools.cache
def _reader(hint: Any) -> _Reader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda data: data
    if origin in (types.UnionType, typing.Union):
        return functools.partial(_read_union, [_reader(argument) for argument in arguments])
    if origin is Literal:
        return functools.partial(_read_choice, arguments)
    if origin in (tuple, list):
        item = _reader(arguments[0])
        return lambda data: origin(map(item, _expect(list, data)))
    if origin in (Mapping, dict):
        if arguments[1] is Any:
            return functools.partial(_expect, dict)
        value = _reader(arguments[1])
        return lambda data: {key: value(inner) for key, inner in _expect(dict, data).items()}
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        return functools.partial(_read_fields, hint, {name: _reader(hints[name]) for name in hints})
    return functools.partial(_expect, (int, float) if hint in (int, float) else hint)


def _read_fields(kind: Any, readers: dict[str, _Reader], data: Any) -> Any:
    if isinstance(data, kind):
        return data
    return kind(**{key: readers[key](value) for key, value in _expect(dict, data).items() if key in readers})


def _read_union(readers: list[_Reader], data: Any) -> Any:
    problems = []
    for reader in readers:
        try:
            return reader(data)
        except TypeError as problem:
            problems.append(str(problem))
    raise TypeError(problems[0])


def _read_choice(choices: tuple[Any, ...], data: Any) -> Any:
    if data not in choices:
        raise TypeError(f"{data!r:.60} is not one of {', '.join(map(str, choices))}")
    return data


def _expect(kind: Any, data: Any) -> Any:
    if not isinstance(data, kind):
        raise TypeError(f"{data!r:.60} is of the wrong type")
    return data
