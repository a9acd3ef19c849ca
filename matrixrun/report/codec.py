"""Dataclasses to strict JSON and back, by their type hints, and one value as its changes from another."""

import contextlib
import dataclasses
import functools
import json
import math
from typing import Any

UNCHANGED: Any = object()


def dumps(value: Any) -> bytes:
    # Few values hold a NaN or a key with `$`, and the encoder alone is much quicker than `_plain`.
    with contextlib.suppress(ValueError):
        if '"$' not in (text := _encode(value)):
            return text.encode()
    return _encode(_plain(value)).encode()


def loads(line: bytes) -> Any:
    return json.loads(line, object_hook=_unescape if b'"$' in line else None)


def build(hint: Any, data: Any) -> Any:
    """Convert parsed JSON to the type `hint`, ignoring unknown fields. Raises TypeError on a mismatch."""
    import msgspec

    try:
        # Lax mode accepts a whole number that was stored as a float, such as a size of 1e9.
        return msgspec.convert(data, hint, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TypeError(str(error)) from error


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
