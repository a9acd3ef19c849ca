"""JSON encoding for the journal, including deltas between two values."""

import contextlib
import dataclasses
import functools
import json
import math
from typing import Any

UNCHANGED: Any = object()


def dumps(value: Any) -> bytes:
    """Encode as strict JSON. The json module does this, since msgspec would write NaN as null."""
    # Few values hold a NaN or a key that starts with `$`, so try without the slow `_escape` first.
    with contextlib.suppress(ValueError):
        if '"$' not in (text := _encode(value)):
            return text.encode()
    return _encode(_escape(value)).encode()


def loads(line: bytes) -> Any:
    return json.loads(line, object_hook=_unescape if b'"$' in line else None)


def convert(hint: Any, data: Any) -> Any:
    """Convert parsed JSON to the type `hint`, ignoring unknown fields. Raises TypeError on a mismatch."""
    import msgspec

    try:
        # Lax mode accepts a whole number that was stored as a float, such as a size of 1e9.
        return msgspec.convert(data, hint, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TypeError(str(error)) from error


def field_values(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name. Unlike `dataclasses.asdict`, this copies nothing."""
    return {name: getattr(value, name) for name in _field_names(value.__class__)}


def make_delta(old: Any, new: Any) -> Any:
    """Return the delta from which `apply_delta` rebuilds `new`, or UNCHANGED.

    In a delta, a dict is merged key by key, `[x]` replaces the value with x, and a scalar replaces it too.
    """
    if old is new:
        return UNCHANGED
    # A change of key order counts as a change, because it is the order of the axes in every report.
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
        delta = {
            key: change
            for key, value in new.items()
            if value is not old[key] and (change := make_delta(old[key], value)) is not UNCHANGED
        }
        return delta or UNCHANGED
    # `==` alone would treat 1, 1.0 and True as the same value.
    if old == new and repr(old) == repr(new):
        return UNCHANGED
    return new if new is None or isinstance(new, str | int | float) else [new]


def apply_delta(old: Any, change: Any) -> Any:
    """Apply a delta. The result shares unchanged parts with `old`, so a large run needs little memory."""
    if isinstance(change, dict):
        return {**old, **{key: apply_delta(old[key], inner) for key, inner in change.items()}}
    return change[0] if isinstance(change, list) else change


def _as_dict(value: Any) -> dict[str, Any]:
    return field_values(value) if hasattr(value, "__dataclass_fields__") else dict(value)


_encode = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=_as_dict
).encode


def _escape(value: Any) -> Any:
    """Write NaN and infinity as `{"$float": "nan"}`, and double the `$` that starts a user's key."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, list | tuple):
        return [_escape(item) for item in value]
    return {
        "$" + key if isinstance(key, str) and key[:1] == "$" else key: _escape(item)
        for key, item in _as_dict(value).items()
    }


def _unescape(data: dict[str, Any]) -> Any:
    if "$float" in data:
        return float(data["$float"])
    return {key.removeprefix("$"): value for key, value in data.items()}


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))
