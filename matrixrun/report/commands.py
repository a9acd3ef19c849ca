"""Commands for people to paste into a shell."""

import functools
import re
import shlex
from collections.abc import Iterable

from matrixrun.core.cell import Cell
from matrixrun.core.secrets import masks_pattern, variable_of
from matrixrun.judge.run import Run
from matrixrun.report.text import inert, printable

_PLAIN = re.compile(r"[\w@%+=,./-][\w@%+=:,./-]*", re.ASCII)


def rerun_command(run: Run, cell: Cell, *, ascii_only: bool = False) -> str:
    """Runs just this cell, from the folder where the run was started."""
    return " ".join(rerun_parts(run, cell, ascii_only=ascii_only))


def rerun_parts(run: Run, cell: Cell, *, ascii_only: bool = False) -> tuple[str, str]:
    """What all cells of the run share, and what picks this one."""
    shared = any(s.name != cell.suite and f"{s.name}:{cell.id}" in run.records for s in run.started.suites)
    name = cell.key if shared or not cell.id else cell.id
    pick = [f"--cell={name}"] if name.startswith("-") else ["--cell", name]
    return run_command(run, ascii_only=ascii_only), shell_line(pick, ascii_only=ascii_only)


def run_command(run: Run, *, ascii_only: bool = False) -> str:
    """A secret in the arguments is read from its variable, and the shell refuses if that is not set."""
    return _command(run.started.arguments, run.started.secrets, ascii_only)


@functools.lru_cache(maxsize=8)
def _command(arguments: tuple[str, ...], secrets: tuple[str, ...], ascii_only: bool) -> str:
    words = ["matrixrun"]
    for argument in arguments:
        # Text and names take turns.
        parts = masks_pattern(secrets).split(argument)
        words.append(
            "".join(
                f'"${{{variable_of(part)}:?}}"' if index % 2 else _quote(part, ascii_only)
                for index, part in enumerate(parts)
                if part or len(parts) == 1
            )
        )
    return " ".join(words)


def shell_line(words: Iterable[str], *, ascii_only: bool = False) -> str:
    """A line for any POSIX shell that reports can show as it is: `printable` and `inert` leave it alone."""
    return " ".join(_quote(word, ascii_only) for word in words)


def _quote(word: str, ascii_only: bool) -> str:
    if _PLAIN.fullmatch(word):
        return word
    if printable(word) == word and (word.isascii() or not ascii_only):
        quoted = shlex.quote(word)
        return quoted if inert(quoted) == quoted else re.sub("#(?=#)", "#''", quoted)
    # Not $'...', which dash lacks. `$(...)` drops final newlines, so those are written out.
    body = word.rstrip("\n")
    escaped = re.sub(r"^-|[^A-Za-z0-9 _=,./:@+-]", _octal, body)
    return f"\"$(printf '{escaped}')\"" + (shlex.quote(word[len(body) :]) if body != word else "")


def _octal(found: re.Match[str]) -> str:
    errors = "surrogateescape" if "\udc80" <= found[0] <= "\udcff" else "surrogatepass"
    return "".join(f"\\{byte:03o}" for byte in found[0].encode(errors=errors))
