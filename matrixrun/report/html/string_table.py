"""A table of the strings in the page's data, so that text shared by many cells is stored once."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from matrixrun.core.cell import Config
from matrixrun.core.identity_cache import IdentityCache
from matrixrun.report.text import clean_text, printable, shorten

_MAX_VALUE_LENGTH, _MAX_SECTION_LENGTH = 1000, 20_000
_OMITTED = "(left out to keep this page small: see results.json and events.jsonl)"
_as_json = json.JSONEncoder(ensure_ascii=False).encode


class StringTable:
    """Stores each string once. After `budget` characters, new strings are replaced by a notice."""

    def __init__(self, budget: int) -> None:
        self.strings = ["", _OMITTED]
        self._budget = budget
        self._indexes = {"": 0}
        self._section_indexes: dict[str, IdentityCache[Any, int]] = {}  # By the section's key.

    def add(self, text: str, limit: int = 4000) -> int:
        """Store the text if it is new, and return its index in `strings`."""
        if (index := self._indexes.get(text)) is None:
            shown = clean_text(shorten(text, limit))
            if len(shown) > self._budget:
                return self.strings.index(_OMITTED)
            self._budget -= len(shown)
            index = self._indexes[text] = len(self.strings)
            self.strings.append(shown)
        return index

    def add_config(self, config: Config) -> dict[str, int]:
        """Store each top-level section as `dotted.key: value` lines. Return the index of each section."""
        indexes = {}
        for key, section in config.items():
            if key not in self._section_indexes:
                self._section_indexes[key] = IdentityCache(partial(self._add_section, key))
            indexes[key] = self._section_indexes[key](section)
        return indexes

    def _add_section(self, key: str, section: Any) -> int:
        return self.add("\n".join(_dotted_lines(key, section)), _MAX_SECTION_LENGTH)


def format_value(value: Any, limit: int = _MAX_VALUE_LENGTH) -> str:
    if type(value) is int:
        return str(value)
    text = value if isinstance(value, str) and value else _as_json(value)
    return printable(shorten(text, limit))


def _dotted_lines(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _dotted_lines(f"{key}.{name}", inner)
    elif value is not None and value != []:
        yield f"{printable(key)}: {format_value(value)}"
