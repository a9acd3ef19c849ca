"""A cell's id: its axes as `key=value`, sorted by key, each value as Hydra would take it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from matrixrun.config.axis import is_text_axis
from matrixrun.core.cell import digest

NO_AXES = "default"
# Linux takes 128 KiB in one argument, and `--cell` must take any id.
MAX_VALUE = 8192

_UNQUOTED = re.compile(r"[\w/:.+$%*@?|-]+", re.ASCII)
_NOT_TEXT = re.compile(
    r"true|false|[-+]?(?:inf|nan|(?:\d[\d_]*\.?[\d_]*|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE
)


def cell_id(terms: Mapping[str, str]) -> str:
    """`terms` holds `format_term(name, value)` by name."""
    return ",".join([terms[name] for name in sorted(terms)]) or NO_AXES


def format_term(name: str, value: Any) -> str:
    text = _spell(value, is_text_axis(name) if isinstance(value, str) else False)
    if len(text) > MAX_VALUE:
        text = _spell(f"{str(value)[:60]}...{digest(value)}", True)
    return f"{name}={text}"


def _spell(value: Any, always_text: bool = False) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{_spell_key(name)}:{_spell(value[name])}' for name in sorted(value))}}}"
    if not isinstance(value, str):
        return json.dumps(value)
    if (
        _UNQUOTED.fullmatch(value)
        and value.lower() != "null"
        and (always_text or not _NOT_TEXT.fullmatch(value))
    ):
        return value
    # An id stays on one line, and can be copied from a terminal or an XML file.
    if not value.isprintable():
        return json.dumps(value)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), value) + "'"


def _spell_key(name: str) -> str:
    return json.dumps(name) if ":" in name else _spell(name, True)
