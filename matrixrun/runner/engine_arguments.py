"""Decides which of a cell's engine arguments are checked, and checks them if its vLLM is on this machine."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from matrixrun.cell.drivers.vllm.argument_checks import (
    ArgumentMistake,
    argument_names,
    find_unknown,
    find_unreadable,
)
from matrixrun.cell.roles import cell_roles
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell, lookup
from matrixrun.core.config import CellConfig
from matrixrun.core.rule import Rule
from matrixrun.results.rule_status import matches_cause


def names_to_check(cell: Cell) -> list[tuple[str, ...]]:
    """Return the names that each role's engine must know, whichever of the cell's rules turn out to apply."""
    roles = cell_roles(CellConfig(cell.config))
    return [_without_excused(cell, index, role.config) for index, role in enumerate(roles)]


def _without_excused(cell: Cell, role: int, config: CellConfig) -> tuple[str, ...]:
    names = argument_names(config)
    for rule in cell.rules if names else ():
        if rule.action == "workaround":
            patched = cell_roles(CellConfig(cell.config_with([rule.name])))[role].config
            kept = argument_names(patched) if patched.driver == config.driver else ()
            names = tuple(name for name in names if name in kept)
        elif rule.action == "xfail":
            names = tuple(name for name in names if not _expects_refusal(rule, name))
    return names


def find_mistakes(
    cells: Iterable[Cell], import_path: Callable[[Cell], tuple[str, ...] | None]
) -> dict[str, ArgumentMistake]:
    """Return the first mistake of each cell that has one. Without an `import_path`, a node checks names."""
    find_once = functools.cache(find_unknown)
    mistakes: dict[str, ArgumentMistake] = {}
    for cell in cells:
        for index, (name, config, _) in enumerate(cell_roles(CellConfig(cell.config))):
            changes = config.roles.get(name, {})
            mistake = find_unreadable(config)
            if (
                not mistake
                and "environment" not in changes
                and (names := _without_excused(cell, index, config))
                and (folders := import_path(cell))
            ):
                mistake = find_once(config.driver, names, folders)
            if mistake:
                is_own = lookup(changes, mistake.key) is not None
                mistakes[cell.key] = (
                    replace(mistake, key=f"roles.{name}.{mistake.key}") if is_own else mistake
                )
                break
    return mistakes


def _expects_refusal(rule: Rule, name: str) -> bool:
    """Return whether a rule describes the error that vLLM itself gives for an argument that it lacks."""
    keyword = f"EngineArgs.__init__() got an unexpected keyword argument {name!r}"
    flag = f"unrecognized arguments: --{name.replace('_', '-')}"
    return matches_cause(rule, Cause(type="TypeError", message=keyword, kind="bug")) or matches_cause(
        rule, Cause(type="UsageError", message=flag, kind="config")
    )
