"""Writes the tables of keys in docs/suites.md from their declarations. Run this file as a script."""

import json
import re
from pathlib import Path

from matrixrun.config import keys
from matrixrun.core.units import format_size

PAGE = Path(__file__).parents[2] / "docs/suites.md"
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def format_default(default):
    if default in (None, [], {}):
        return ""
    if isinstance(default, int) and default >= 2**20:
        default = format_size(default).replace(" ", "")
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def format_row(key):
    return f"| `{key.name.replace('**', '*')}` | {format_default(key.default)} | {key.help} |\n"


def with_current_tables(page):
    before, between, after = re.split(rf"{re.escape(HEADER)}(?:\|.*\n)*", page)
    cell_table, run_table = ("".join(map(format_row, table)) for table in (keys.CELL_KEYS, keys.RUN_KEYS))
    return before + HEADER + cell_table + between + HEADER + run_table + after


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
