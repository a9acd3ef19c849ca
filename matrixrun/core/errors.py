"""Error types and exit codes. The command line maps each error to its exit code."""

from collections.abc import Iterable
from enum import IntEnum

from matrixrun.core.close_match import closest


class ExitCode(IntEnum):
    """The exit codes of the command line."""

    OK = 0
    RED = 1
    USAGE = 2
    BROKEN = 3
    NOTHING_RAN = 5
    INTERRUPTED = 130
    TERMINATED = 143


class ConfigError(Exception):
    """Bad usage or config, found before anything started. `where` is a `file:line` or an argument."""

    def __init__(self, where: str, problem: str, hint: str | None = None) -> None:
        super().__init__(where, problem, hint)
        self.where = where
        self.problem = problem
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}" + (f"\n  {self.hint}" if self.hint else "")


class RunError(Exception):
    """A failure of the run itself, such as an unreachable cluster or a folder that cannot be written."""


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """Return a hint that names the closest known name, or None if none is close."""
    near = closest(name, known)
    return f"did you mean {near!r}?" if near else None


def spelling_hint(name: str, known: Iterable[str]) -> str:
    """Return a hint for a misspelt name: a known name that is close, or else a list of them."""
    names = sorted(known)
    if hint := did_you_mean(name, names):
        return hint
    if not names:
        return "there are none"
    return f"choose from {', '.join(names[:20])}" + (", ..." if len(names) > 20 else "")
