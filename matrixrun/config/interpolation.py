"""Resolves the `${...}` in a cell with OmegaConf, once for each distinct set of the values that they read."""

import collections
import datetime
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from matrixrun.cell.driver import implied_driver
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.config.value_types import AS_TYPED, ValueType
from matrixrun.core.engine_spelling import written_path

_MAX_CHARACTERS = 2**20
_MAX_DEPTH = 50

ESCAPE_HINT = "for the text itself, write \\${ in place of ${ (in YAML's double quotes, \\\\${)"
ABSENT: Any = object()
# These parts of a path cannot be keys. They stand for a mapping's list of keys, and for the cell's options.
KEYS, CHOICES = "${keys}", "${choices}"


@dataclass(frozen=True)
class RunContext:
    """What interpolations see besides their cell. It is the same for the whole run."""

    cwd: Path
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    now: datetime.datetime = field(default_factory=lambda: datetime.datetime.now().astimezone())
    results: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    resolver_cache: dict[str, Any] = field(
        default_factory=lambda: collections.defaultdict(dict), init=False, repr=False
    )


@dataclass(frozen=True, slots=True, eq=False)
class Deferred:
    """A value that can be read only once the rest of its cell is known."""

    node: SourceValue
    key: str
    type: ValueType


# By path: the value that was read, in a form that can be hashed, and whether it may differ in the next run.
_Reads = dict[tuple[str, ...], tuple[Hashable, bool]]


class _Result(NamedTuple):
    value: Any
    # For a value that may differ in the next run: the value with such interpolations left as written.
    stable: Any = ABSENT


class _Branch(NamedTuple):
    """A step towards a cached result: the path that is read next, and what follows for each value of it."""

    path: tuple[str, ...]
    by_value: dict[Hashable, Any]


def is_deferred(node: SourceValue) -> bool:
    """Return whether the value has an interpolation. Fail on a malformed one now, not in a later cell."""
    if isinstance(node.value, str):
        if "${" not in node.value:
            return False
        from matrixrun.config.omegaconf_view import parse_template  # OmegaConf is slow to import.

        try:
            parse_template(node.value)
        except ValueError as error:
            node.fail(f"{node.display} is not a valid interpolation: {error}", ESCAPE_HINT)
        return True
    inner = node.value.values() if isinstance(node.value, dict) else node.value or ()
    return sum(map(is_deferred, inner)) > 0  # Unlike `any`, this checks the syntax of every item.


def is_mandatory(node: SourceValue) -> bool:
    """Return whether the value is `???`, which an override must replace."""
    return isinstance(node.value, Unquoted) and node.value == "???"


class Resolver:
    """Reads a config that contains Deferred values, resolving only those that are asked for."""

    def __init__(
        self,
        config: Mapping[str, Any],
        names: Mapping[str, Any],
        context: RunContext,
        groups: Mapping[str, str] | None = None,
    ) -> None:
        self.config = config
        self.names = names  # What `${...}` can refer to besides the config: suite, case, paired axes.
        self.context = context
        self.volatile: dict[str, Any] = {}  # The stable form of each value that may differ in the next run.
        self._groups = groups
        self._resolved: dict[str, Any] = {}
        self._in_progress: list[Deferred] = []
        self._reads: _Reads = {}  # What the current result has read so far.
        self._characters_used = 0

    def get(self, key: str) -> Any:
        """Return the resolved value of a dotted key, or None if it is unset."""
        found = self._find(key.split("."))
        return None if found is ABSENT else self.resolve(found)

    def resolve(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self.resolve(item) for name, item in value.items()}
        if type(value) is not Deferred:
            return value
        if value.key not in self._resolved:
            self._resolved[value.key] = self._resolve_deferred(value)
        return self._resolved[value.key]

    def observe(self, path: tuple[str, ...]) -> Any:
        """Return the value at a path, and note that the current result depends on it."""
        found: Any
        if path[-1] == KEYS:
            mapping = self._find(path[:-1])
            found = list(mapping) if type(mapping) is dict else []
        elif path[0] == CHOICES:
            found = list((self._groups or {}).items())
        else:
            found = self._find(path)
        if found is ABSENT and any(name.startswith(f"{'.'.join(path)}.") for name in self.names):
            found = {}
        is_volatile = bool(self.volatile) and ".".join(written_path(self.config, path)) in self.volatile
        self._reads[path] = (dict if type(found) is dict else repr(found), is_volatile)
        return found

    def _find(self, path: Sequence[str]) -> Any:
        """Return the value at a path. The entries of a mapping are left unresolved."""
        found: Any = self.config
        for depth, part in enumerate(written_path(self.config, path), 1):
            if type(found) is dict and part in found:
                found = found[part]
            elif type(found) is list and part.isdecimal() and int(part) < len(found):
                found = found[int(part)]
            else:
                found = self.names.get(".".join(path[:depth]), ABSENT)
            if type(found) is Deferred:
                found = _parts(found) if found in self._in_progress else self.resolve(found)
                if type(found) is Deferred:
                    found = self.resolve(found)
        return implied_driver(self.config) if found is None and tuple(path) == ("driver",) else found

    def _resolve_deferred(self, value: Deferred) -> Any:
        if is_mandatory(value.node):
            hint = f"give it one, as in {value.key}=VALUE; for the text itself, write '???' in quotes"
            value.node.fail(f"{value.key} is ???, so it needs a value", hint)
        keys = [deferred.key for deferred in self._in_progress]
        if value.key in keys:
            value.node.fail(f"interpolation goes in a circle: {' -> '.join([*keys, value.key])}")
        if len(keys) >= _MAX_DEPTH:
            value.node.fail(f"interpolations refer to each other deeper than the limit of {_MAX_DEPTH}")
        self._in_progress.append(value)
        result, _ = self._cached(value, lambda: self._read(value))
        self._in_progress.pop()
        if result.stable is not ABSENT:
            self.volatile[value.key] = result.stable
        return result.value

    def _cached(self, name: Hashable, compute: Callable[[], _Result]) -> tuple[_Result, _Reads]:
        """Return a result and what it read. An earlier one is reused if it read the same values."""
        outer_reads, self._reads = self._reads, {}
        table, key = self.context.results, name
        while type(found := table.get(key)) is _Branch:
            self.observe(found.path)
            table, key = found.by_value, self._reads[found.path]
        if found is None:
            known = len(self._reads)
            found = compute()
            for path, value in list(self._reads.items())[known:]:
                branch = table[key] = _Branch(path, {})
                table, key = branch.by_value, value
            table[key] = found
        reads, self._reads = self._reads, outer_reads
        return found, reads

    def _read(self, value: Deferred) -> _Result:
        results: list[_Result] = []

        def resolved(tree: Any, node: SourceValue, key: str) -> Any:
            results.append(self._evaluate(tree, node, key))
            return results[-1].value

        read = value.type.read(_substitute(value.node, value.key, resolved), value.key)
        if all(result.stable is ABSENT for result in results):
            return _Result(read)
        forms = (result.value if result.stable is ABSENT else result.stable for result in results)
        stable = _substitute(value.node, value.key, lambda *_: next(forms))
        return _Result(read, AS_TYPED.read(stable, value.key))

    def _evaluate(self, tree: Any, node: SourceValue, key: str) -> _Result:
        """Evaluate one `${...}`. Each has its own cache, since a text may combine every axis."""

        def compute() -> _Result:
            from matrixrun.config.resolvers import Evaluation  # OmegaConf is slow to import.

            evaluation = Evaluation(self, node)
            value = evaluation.run(tree, key)
            reads_volatile = any(is_volatile for _, is_volatile in self._reads.values())
            is_volatile = reads_volatile or evaluation.is_volatile(has_inputs=bool(self._reads))
            return _Result(value, tree.getText() if is_volatile else ABSENT)

        result, reads = self._cached((key, tree), compute)
        self._reads |= reads
        self._characters_used += len(str(result.value))
        if self._characters_used > _MAX_CHARACTERS:
            node.fail(f"interpolation exceeds the limit of {_MAX_CHARACTERS >> 20} MiB of text in one cell")
        return result


def _substitute(node: SourceValue, key: str, evaluate: Callable[[Any, SourceValue, str], Any]) -> SourceValue:
    """Replace the interpolations anywhere inside a value."""
    value = node.value
    if isinstance(value, list):
        value = [_substitute(item, f"{key}.{index}", evaluate) for index, item in enumerate(value)]
    elif isinstance(value, dict):
        value = {name: _substitute(item, f"{key}.{name}", evaluate) for name, item in value.items()}
    elif value is not None and "${" in value:
        from matrixrun.config.omegaconf_view import fill_template

        return SourceValue.from_json(fill_template(value, lambda tree: evaluate(tree, node, key)), node.where)
    else:
        return node
    return SourceValue(value, node.where)


@functools.lru_cache(maxsize=1024)
def _parts(value: Deferred) -> Deferred | dict[str, Deferred]:
    """Take apart a list or a mapping that is being resolved, so that its items can refer to each other."""
    inner = value.node.value
    if not isinstance(inner, list | dict):
        return value
    items = inner.items() if isinstance(inner, dict) else enumerate(inner)
    return {str(name): Deferred(item, f"{value.key}.{name}", AS_TYPED) for name, item in items}
