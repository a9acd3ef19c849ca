"""Encodes the dataclass messages that the processes of a node exchange, each as one line of JSON."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, get_args, get_origin

_TYPE_KEY = "$matrixrun_type"


def encode(message: object) -> bytes:
    return json.dumps(message, default=_tagged_fields).encode() + b"\n"


def decode(line: bytes, message_type: type | UnionType, nested: Iterable[type] = ()) -> Any:
    """Rebuild a message of a class, or of a union of classes. Tuples come back as lists.

    `nested` are the dataclasses inside the message. Raises ValueError for a line that is no such message.
    """
    classes = get_args(message_type) if isinstance(message_type, UnionType) else [message_type]
    by_name = {cls.__name__: cls for cls in (*classes, *nested)}

    def rebuild(fields: dict[str, Any]) -> Any:
        return by_name[fields.pop(_TYPE_KEY)](**fields) if _TYPE_KEY in fields else fields

    try:
        message = json.loads(line, object_hook=rebuild)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"unknown message or field: {error}") from error
    if not isinstance(message, message_type):
        raise ValueError(f"not a message: {line[:80]!r}")
    return message


def check_fields(message: Any) -> None:
    """Raise ValueError if a field of a decoded dataclass does not have its annotated type."""
    for field in dataclasses.fields(message):
        if not _has_type(getattr(message, field.name), field.type):
            raise ValueError(f"{type(message).__name__}.{field.name} has a value of the wrong type")


def _has_type(value: object, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, UnionType):
        return any(_has_type(value, option) for option in arguments)
    if origin is Mapping:  # The keys of a JSON object are always strings.
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if origin is Sequence:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if annotation in (int, float) and isinstance(value, int):
        return abs(value) <= sys.float_info.max
    if dataclasses.is_dataclass(value):
        check_fields(value)
    return isinstance(value, annotation)


def _tagged_fields(value: object) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return {_TYPE_KEY: type(value).__name__, **vars(value)}
