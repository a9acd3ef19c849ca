"""Builds shell commands for users to paste, such as the one that reruns a cell."""

import functools
import re
import shlex
from collections.abc import Iterable

from matrixrun.core.cell import Cell
from matrixrun.core.secrets import env_var_name, placeholder_pattern
from matrixrun.report.text import escape_ci_commands, printable
from matrixrun.results.run import Run

_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=,./-][\w@%+=:,./-]*", re.ASCII)


def rerun_command(run: Run, cell: Cell, *, ascii_only: bool = False) -> str:
    """Return the command that runs only this cell, from the folder where the run started."""
    return " ".join(rerun_parts(run, cell, ascii_only=ascii_only))


def rerun_parts(run: Run, cell: Cell, *, ascii_only: bool = False) -> tuple[str, str]:
    """Return the rerun command in two parts: the run's own command, and the `--cell` option."""
    ambiguous = any(
        suite.name != cell.suite and f"{suite.name}:{cell.id}" in run.records for suite in run.started.suites
    )
    name = cell.key if ambiguous or not cell.id else cell.id
    selector = [f"--cell={name}"] if name.startswith("-") else ["--cell", name]
    return run_command(run, ascii_only=ascii_only), shell_line(selector, ascii_only=ascii_only)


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
                f'"${{{env_var_name(part)}:?}}"' if index % 2 else _quote(part, ascii_only)
                for index, part in enumerate(parts)
                if part or len(parts) == 1
            )
        )
    return " ".join(words)


def shell_line(words: Iterable[str], *, ascii_only: bool = False) -> str:
    """Quote words for any POSIX shell, in a form that `printable` and `inert` leave unchanged."""
    return " ".join(_quote(word, ascii_only) for word in words)


def _quote(word: str, ascii_only: bool) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(word):
        return word
    if printable(word) == word and (word.isascii() or not ascii_only):
        quoted = shlex.quote(word)
        return quoted if escape_ci_commands(quoted) == quoted else re.sub("#(?=#)", "#''", quoted)
    # Use printf, since dash lacks $'...'. `$(...)` strips trailing newlines, so they are quoted apart.
    body = word.rstrip("\n")
    escaped = re.sub(r"^-|[^A-Za-z0-9 _=,./:@+-]", _octal_escape, body)
    return f"\"$(printf '{escaped}')\"" + (shlex.quote(word[len(body) :]) if body != word else "")


def _octal_escape(match: re.Match[str]) -> str:
    errors = "surrogateescape" if "\udc80" <= match[0] <= "\udcff" else "surrogatepass"
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors=errors))
