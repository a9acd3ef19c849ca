"""Formats cell ids. An id is the cell's axes as `key=value` terms in Hydra's grammar, sorted by key."""

import json
import re
from collections.abc import Mapping
from typing import Any

from matrixrun.config.axis import is_text_axis
from matrixrun.core.cell import digest

_ID_WITHOUT_AXES = "default"
# Linux allows 128 KiB in one argument, and `--cell` must accept any id.
_MAX_VALUE_LENGTH = 8192

_UNQUOTED = re.compile(r"[\w/:.+$%*@?|-]+", re.ASCII)
# Hydra reads these as booleans or numbers unless they are quoted.
_NOT_TEXT = re.compile(
    r"true|false|[-+]?(?:inf|nan|(?:\d[\d_]*\.?[\d_]*|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE
)


def join_terms(terms: Mapping[str, str]) -> str:
    """Join the terms, which are given by the name of their axis."""
    return ",".join([terms[name] for name in sorted(terms)]) or _ID_WITHOUT_AXES


def format_id(axes: Mapping[str, Any]) -> str:
    """Return the id of a cell with these axis values."""
    return join_terms({name: format_term(name, value) for name, value in axes.items()})


def format_term(name: str, value: Any) -> str:
    """Return `name=value`. A very long value is shortened to its start and a hash."""
    text = _format_value(value, is_text_key=isinstance(value, str) and is_text_axis(name))
    if len(text) > _MAX_VALUE_LENGTH:
        text = _format_value(f"{str(value)[:60]}...{digest(value)}", is_text_key=True)
    return f"{name}={text}"


def _format_value(value: Any, is_text_key: bool = False) -> str:
    """Format a value as Hydra reads it. Where the key's type is text, the string "1.0" needs no quotes."""
    if isinstance(value, list):
        return "[" + ",".join(map(_format_value, value)) + "]"
    if isinstance(value, dict):
        entries = (f"{_format_key(key)}:{_format_value(value[key])}" for key in sorted(value))
        return "{" + ",".join(entries) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    reads_as_text = value.lower() != "null" and (is_text_key or not _NOT_TEXT.fullmatch(value))
    if reads_as_text and _UNQUOTED.fullmatch(value):
        return value
    # JSON's escapes keep an id on one line, so that it can be copied from a terminal or an XML file.
    if not value.isprintable():
        return json.dumps(value)
    # Hydra escapes a quote, and doubles only the backslashes that come before a quote or at the end.
    escaped = re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value)
    return f"'{escaped}'"


def _format_key(key: str) -> str:
    return json.dumps(key) if ":" in key else _format_value(key, is_text_key=True)
