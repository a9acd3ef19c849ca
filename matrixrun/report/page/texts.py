"""The texts that the page's cells share, each stored once."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from matrixrun.core.cell import Config
from matrixrun.report.text import clean, printable, shorten

_LONGEST_VALUE, _LONGEST_SECTION = 1000, 20_000
_LEFT_OUT = "(left out to keep this page small: see results.json and events.jsonl)"
_as_json = json.JSONEncoder(ensure_ascii=False).encode


class Texts:
    """Gives a text's index in `all`. Once `room` characters are spent, new texts are left out."""

    def __init__(self, room: int) -> None:
        self.all = ["", _LEFT_OUT]
        self._room = room
        self._indexes = {"": 0}
        self._sections: dict[tuple[str, int], tuple[Any, int]] = {}

    def index(self, text: str, limit: int = 4000) -> int:
        if (found := self._indexes.get(text)) is None:
            shown = clean(shorten(text, limit))
            if len(shown) > self._room:
                return 1
            self._room -= len(shown)
            found = self._indexes[text] = len(self.all)
            self.all.append(shown)
        return found

    def config(self, config: Config) -> dict[str, int]:
        """Each top-level key as lines of dotted keys, less those that are unset."""
        found = {}
        for key, part in config.items():
            # Cells share most parts. A part is held here, so that no other object takes its id.
            if (known := self._sections.get((key, id(part)))) is None:
                text = "\n".join(_lines(key, part))
                known = self._sections[key, id(part)] = part, self.index(text, _LONGEST_SECTION)
            found[key] = known[1]
        return found


def spelt(value: Any, limit: int = _LONGEST_VALUE) -> str:
    if type(value) is int:
        return str(value)
    text = value if isinstance(value, str) and value else _as_json(value)
    return printable(shorten(text, limit))


def _lines(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _lines(f"{key}.{name}", inner)
    elif value is not None and value != []:
        yield f"{printable(key)}: {spelt(value)}"
