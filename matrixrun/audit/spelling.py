"""Finds conditions of `exclude` and `adjust` that a slip in an open key keeps from ever matching."""

import difflib
from collections.abc import Iterator, Sequence

from matrixrun.config import keys
from matrixrun.config.conditions import dotted
from matrixrun.config.suite import Source
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError


def misspelt_keys(source: Source, cells: Sequence[Cell]) -> Iterator[ConfigError]:
    """Only a near miss of an axis counts, since a condition may wait for a key from the command line."""
    own = [cell for cell in cells if cell.suite == source.name]
    blocks = (source.block, *source.cases.values())
    axes = {name for block in blocks for name in block.axes} | {name for cell in own for name in cell.axes}
    whens = [node for block in blocks for node in block.exclude]
    whens += [
        when for block in blocks for node in block.adjust if (when := node.entries("adjust").get("when"))
    ]
    for item in (item for when in whens for item in when.items()):
        for name, node in dotted(item.entries("a condition")):
            key = keys.find(name)
            if key and key.is_open and name not in axes and all(cell.value(name) is None for cell in own):
                for near in difflib.get_close_matches(name, axes, n=1, cutoff=0.9):
                    yield ConfigError(node.where, f"no cell has the key {name!r}", f"did you mean {near!r}?")
