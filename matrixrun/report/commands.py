"""Builds shell commands for users to paste, such as the one that reruns a cell."""

import functools

from matrixrun.core import shell
from matrixrun.core.cell import Cell
from matrixrun.core.secrets import env_var_name, placeholder_pattern
from matrixrun.results.run import Run


def rerun_command(run: Run, cell: Cell, *, ascii_only: bool = False) -> str:
    """Return the command that runs only this cell, from the folder where the run started."""
    return " ".join(rerun_parts(run, cell, ascii_only=ascii_only))


def cell_commands(run: Run, cell: Cell, *, ascii_only: bool = False) -> dict[str, str]:
    """Return the commands that a report gives with a failure, by their labels."""
    rerun = rerun_command(run, cell, ascii_only=ascii_only)
    return {"rerun": rerun, "debug": rerun.replace("matrixrun", "matrixrun debug", 1)}


def rerun_parts(run: Run, cell: Cell, *, ascii_only: bool = False) -> tuple[str, str]:
    """Return the rerun command in two parts: the run's own command, and the `--cell` option."""
    ambiguous = any(
        suite.name != cell.suite and f"{suite.name}:{cell.id}" in run.records for suite in run.started.suites
    )
    name = cell.key if ambiguous or not cell.id else cell.id
    return run_command(run, ascii_only=ascii_only), cell_option(name, ascii_only=ascii_only)


def cell_option(name: str, *, ascii_only: bool = False) -> str:
    """Return the `--cell` option for a cell's id or key."""
    return shell.join([f"--cell={name}"] if name.startswith("-") else ["--cell", name], ascii_only=ascii_only)


def run_command(run: Run, *, ascii_only: bool = False) -> str:
    """Return the run's command. A secret is written as `${VARIABLE:?}`, which fails if it is unset."""
    return _build_command(run.started.arguments, run.started.secrets, ascii_only)


@functools.lru_cache(maxsize=8)
def _build_command(arguments: tuple[str, ...], secrets: tuple[str, ...], ascii_only: bool) -> str:
    words = ["matrixrun"]
    for argument in arguments:
        # The split puts literal text at even indexes and the names of secrets at odd ones.
        parts = placeholder_pattern(secrets).split(argument)
        words.append(
            "".join(
                f'"${{{env_var_name(part)}:?}}"' if index % 2 else shell.quote(part, ascii_only=ascii_only)
                for index, part in enumerate(parts)
                if part or len(parts) == 1
            )
        )
    return " ".join(words)
