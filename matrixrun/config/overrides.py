"""Parses one command-line override."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from matrixrun.config.layer import flatten
from matrixrun.config.source_value import SourceValue
from matrixrun.core import shell
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.errors import ConfigError

_ARGUMENT = re.compile(r"(~|\+{0,2})([^\s=~+<>!,]+)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Override:
    """One `key=value`, `key=a,b` or `~key` argument."""

    key: str
    values: tuple[SourceValue, ...]  # Empty for a deletion.
    sweep: bool
    where: str  # The argument, for error messages.
    adds: bool = False  # Whether it starts with `+`.
    expected: SourceValue | None = None  # The value in `~key=value`.

    @property
    def root(self) -> str:
        return self.key.partition(".")[0]


def override_key(argument: str) -> str:
    """Return the key of an override, without parsing or checking it."""
    return argument.partition("=")[0].lstrip("+~")


def parse_override(argument: str, list_options: Callable[[str], Iterable[str]], where: str = "") -> Override:
    """Parse an argument. `list_options` returns the names that `glob(...)` chooses from for a key."""
    where = where or (argument if len(argument) <= 200 else f"{argument[:200]}...")
    match = _ARGUMENT.fullmatch(argument)
    if match is None or (match[3] is None and match[1] != "~"):
        raise ConfigError(where, "an override is written key=value", _syntax_hint(argument))
    prefix, key, text = match.groups()
    key = re.sub(r"\[(-?\d+)\]", r".\1", key)
    group, _, package = key.partition("@")
    if package.removeprefix("_global_.") == group.replace("/", "."):
        key = group  # The package is the group's usual one.
    if prefix == "~" and text in (None, "", "null"):
        return Override(key, (), False, where)
    from matrixrun.config.override_values import parse_values  # Hydra is slow to import.

    values, sweep = parse_values(key, text, where, lambda: list(list_options(key)))
    if prefix != "~":
        return Override(key, values, sweep, where, adds=bool(prefix))
    if sweep:
        raise ConfigError(where, "a deletion cannot be swept", f"write ~{key}")
    return Override(key, (), False, where, expected=values[0])


def latest_overrides(
    arguments: Sequence[str], list_options: Callable[[str], Iterable[str]]
) -> Iterator[Override]:
    """Parse the arguments. As in Hydra, the last override of a key wins, but mappings are merged."""
    counts = collections.Counter(standard_key(override_key(argument)) for argument in arguments)
    latest: dict[str, str | Override] = {}
    for argument in arguments:
        key = standard_key(override_key(argument))
        entries: dict[str, str | Override] = {key: argument}
        if counts[key] > 1 and argument.partition("=")[2].startswith("{"):
            whole = parse_override(argument, list_options)
            if len(whole.values) == 1:
                flat = flatten({whole.key: whole.values[0]}).items()
                entries = {
                    standard_key(name): replace(whole, key=name, values=(node,)) for name, node in flat
                }
        latest |= entries
    for found in latest.values():
        yield parse_override(found, list_options) if isinstance(found, str) else found


def _syntax_hint(argument: str) -> str:
    if re.match(r"[\w.]+(?:[<>]|!=)", argument):
        return f"to pick cells, write --only {shell.quote(argument)}"
    if tests := re.match(r"[\w./-]+\.py\b(?:::\w+)*|(?:\./)?tests?/[\w/-]*\Z", argument):
        return f"for pytest's tests, write pytest.tests={tests[0]}"
    if re.fullmatch(r"[\w/-]+(?:\.ya?ml)?", argument):
        return f"for a suite, write suite={argument}"
    return "put no space around the =, and quote a value that contains spaces"
