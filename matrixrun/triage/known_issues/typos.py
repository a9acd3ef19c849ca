"""Finds `exclude` and `adjust` conditions that never match because of a typo in a free-form key."""

from collections.abc import Iterator, Sequence

from matrixrun.config import keys
from matrixrun.config.conditions import dotted_items
from matrixrun.config.suite import RawSuite
from matrixrun.core.cell import Cell
from matrixrun.core.close_match import closest
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.errors import ConfigError


def find_key_typos(suite: RawSuite, cells: Sequence[Cell]) -> Iterator[ConfigError]:
    """Yield an error for each key that nearly matches an axis. Others may be set by an override."""
    cells = [cell for cell in cells if cell.suite == suite.name]
    blocks = (suite.block, *suite.cases.values())
    axes = {name for block in blocks for name in block.axes} | {name for cell in cells for name in cell.axes}
    excludes = [node for block in blocks for node in block.exclude]
    adjusts = [node.entries("adjust").get("when") for block in blocks for node in block.adjust]
    for condition in (item for when in (*excludes, *adjusts) if when for item in when.items()):
        for name, node in dotted_items(condition.entries("a condition")):
            key = keys.find(name)
            is_free = key and key.is_open and standard_key(name) not in map(standard_key, axes)
            axis = closest(name, axes, min_similarity=0.9) if is_free else None
            if axis and all(cell.value(name) is None for cell in cells):
                yield ConfigError(node.where, f"no cell has the key {name!r}", f"did you mean {axis!r}?")
