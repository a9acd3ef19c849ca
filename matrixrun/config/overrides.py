"""Command-line overrides: their signs and keys."""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from matrixrun.config.node import Node
from matrixrun.core.errors import ConfigError

_ARGUMENT = re.compile(r"(~|\+{0,2})([^\s=~+<>!,]+)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Override:
    """`values` is empty for a deletion. `where` is the argument."""

    key: str
    values: tuple[Node, ...]
    sweep: bool
    where: str


def parse_override(argument: str, options: Callable[[str], Iterable[str]]) -> Override:
    """`options` gives the names that `glob(...)` chooses from, for a key."""
    where = argument if len(argument) <= 200 else f"{argument[:200]}..."
    found = _ARGUMENT.fullmatch(argument)
    if found is None or (found[3] is None and found[1] != "~"):
        raise ConfigError(where, "an override is written key=value", _how_to_write(argument))
    sign, key, text = found.groups()
    if sign == "~":
        return Override(key, (), False, where)
    from matrixrun.config.grammar import read_values  # Importing Hydra takes longer than all the rest.

    return Override(key, *read_values(key, text, where, lambda: list(options(key))), where)


def _how_to_write(argument: str) -> str:
    if re.match(r"[\w.]+(?:[<>]|!=)", argument):
        return f"to pick cells, write --only {shlex.quote(argument)}"
    if re.fullmatch(r"[\w/-]+(?:\.ya?ml)?", argument):
        return f"for a suite, write suite={argument}"
    return "put no space around the =, and quote a value that holds spaces"
