"""The roles of a cell, each with its own config. Most cells have one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from matrixrun.core.cell import UNSET, assign_path
from matrixrun.core.config import CellConfig
from matrixrun.core.parts import MAIN_ROLE

COMPANION = "companion"  # The one entry of a role that is not a key of a cell.
# A null entry of these mappings removes the one that the role would inherit.
_TEXT_MAPPINGS = (("env",), ("environment", "packages"), ("environment", "overlay"))


class Role(NamedTuple):
    """A named kind of part. It runs as one part on each of `config.parallel.nodes` nodes."""

    name: str
    config: CellConfig
    companion: bool = False  # Whether it only serves the others, and is ended once they have passed.


def roles_of(config: CellConfig) -> Sequence[Role]:
    """Return the roles in the order in which they were written, each with its keys merged into the cell's."""
    if not config.roles:
        return (Role(MAIN_ROLE, config),)
    return [
        Role(name, _merge(config, changes), bool(changes.get(COMPANION)))
        for name, changes in config.roles.items()
    ]


def program_driver(values: Mapping[str, Any]) -> str | None:
    """Return the driver that the `command` or the `function` among these values implies."""
    return "command" if values.get("command") else "python" if values.get("function") else None


def _merge(config: CellConfig, changes: Mapping[str, Any]) -> CellConfig:
    merged = {**config.raw, "driver": program_driver(changes) or config.driver}
    for path, value in _leaves(changes, ()):
        if path != (COMPANION,):
            is_removed = value is None and path[:-1] in _TEXT_MAPPINGS
            merged = assign_path(merged, path, UNSET if is_removed else value)
    return CellConfig(merged)


def _leaves(values: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in values.items():
        # An empty section changes nothing, whereas an empty mapping inside one is a value.
        if isinstance(value, dict) and (value or not path):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value
