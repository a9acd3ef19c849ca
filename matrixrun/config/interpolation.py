"""Resolves `${...}` as OmegaConf does, using its parser for everything but plain references.

Resolving through a DictConfig costs about a millisecond a cell, so templates are parsed once and resolved
against plain dicts.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from matrixrun.cell.driver import implied_driver
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.config.value_types import ValueType
from matrixrun.core.engine_spelling import written_path
from matrixrun.core.errors import ConfigError, spelling_hint

_MAX_CHARACTERS = 2**20
_MAX_DEPTH = 50

_REFERENCE = re.compile(r"\$\{([A-Za-z_][\w.-]*)\}")
_ESCAPE_HINT = "for the text itself, write \\${ in place of ${ (in YAML's double quotes, \\\\${)"
_ABSENT: Any = object()


@dataclass(frozen=True, slots=True)
class Deferred:
    """A value that can be read only once the rest of its cell is known."""

    node: SourceValue
    key: str
    type: ValueType
    # At most one pair: the references that were last used, and the result. Cells that agree share it.
    last_result: list[tuple[list[tuple[str, Any]], Any]] = field(default_factory=list, compare=False)


def is_deferred(node: SourceValue) -> bool:
    """Return whether the value has an interpolation. Fail on a malformed one now, not in a later cell."""
    if isinstance(node.value, str):
        if "${" not in node.value:
            return False
        try:
            _parse_template(node.value)
        except ValueError as error:
            node.fail(f"{node.display} is not a valid interpolation: {error}", _ESCAPE_HINT)
        return True
    inner = node.value.values() if isinstance(node.value, dict) else node.value or ()
    return sum(map(is_deferred, inner)) > 0  # Unlike `any`, this checks the syntax of every item.


def is_mandatory(node: SourceValue) -> bool:
    """Return whether the value is `???`, which an override must replace."""
    return isinstance(node.value, Unquoted) and node.value == "???"


@functools.cache
def _parse_template(text: str) -> Any:
    """Return alternating text and references, or OmegaConf's parse tree if the template has more syntax."""
    parts = _REFERENCE.split(text)
    if not any("${" in part for part in parts) and "\\${" not in text:
        return parts
    return _parse_tree(text, "configValue", "DEFAULT_MODE")


def _parse_tree(text: str, rule: str, mode: str) -> Any:
    from omegaconf.errors import GrammarParseError
    from omegaconf.grammar_parser import parse

    try:
        return parse(text, parser_rule=rule, lexer_mode=mode)
    except (GrammarParseError, RecursionError) as error:
        raise ValueError(str(error).partition(" expecting")[0][:120]) from None


class Resolver:
    """Reads a config that contains Deferred values, resolving only those that are asked for."""

    def __init__(
        self, config: Mapping[str, Any], names: Mapping[str, Any], environ: Mapping[str, str] = os.environ
    ) -> None:
        self._environ = environ
        self.config = config
        self.names = names  # What `${...}` can refer to besides the config: suite, case, paired axes.
        self._resolved: dict[str, Any] = {}
        self._in_progress: list[Deferred] = []
        self._references: list[tuple[str, Any]] = []
        self._characters_used = 0

    def get(self, key: str, default: Any = None) -> Any:
        """Return the resolved value of a dotted key."""
        found: Any = self.config
        for part in written_path(self.config, key.split(".")):
            if type(found) is Deferred:
                found = self.resolve(found)
            if type(found) is dict and part in found:
                found = found[part]
            elif type(found) is list and part.isdecimal() and int(part) < len(found):
                found = found[int(part)]
            else:
                return self.names.get(key, default)
        if found is None and key == "driver":
            return implied_driver(self.config)
        return self.resolve(found)

    def resolve(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self.resolve(item) for name, item in value.items()}
        if type(value) is not Deferred:
            return value
        if value.key not in self._resolved:
            self._resolved[value.key] = self._read(value)
        return self._resolved[value.key]

    def _read(self, value: Deferred) -> Any:
        """Resolve one value, reusing its last result if everything that it refers to is unchanged."""
        if is_mandatory(value.node):
            hint = f"give it one, as in {value.key}=VALUE; for the text itself, write '???' in quotes"
            value.node.fail(f"{value.key} is ???, so it needs a value", hint)
        keys = [deferred.key for deferred in self._in_progress]
        if value.key in keys:
            value.node.fail(f"interpolation goes in a circle: {' -> '.join([*keys, value.key])}")
        if len(keys) >= _MAX_DEPTH:
            value.node.fail(f"interpolations refer to each other more than {_MAX_DEPTH} deep")
        self._in_progress.append(value)
        cache = value.last_result
        if not cache or any(self.get(path, _ABSENT) is not used for path, used in cache[0][0]):
            outer_references, self._references = self._references, []
            result = value.type.read(self._substitute(value.node, value.key), value.key)
            cache[:] = [(self._references, result)]
            self._references = outer_references
        self._in_progress.pop()
        return cache[0][1]

    def _substitute(self, node: SourceValue, key: str) -> SourceValue:
        """Replace the interpolations anywhere inside a value."""
        value = node.value
        if isinstance(value, list):
            value = [self._substitute(item, f"{key}.{index}") for index, item in enumerate(value)]
        elif isinstance(value, dict):
            value = {name: self._substitute(item, f"{key}.{name}") for name, item in value.items()}
        elif value is not None and "${" in value:
            return SourceValue.from_json(self._evaluate(node, key), node.where)
        else:
            return node
        return SourceValue(value, node.where)

    def _evaluate(self, node: SourceValue, key: str) -> Any:
        """Evaluate one template. One that is a single reference keeps the type of what it refers to."""
        parsed = _parse_template(node.value)
        if not isinstance(parsed, list):
            return self._visit(parsed, node, key)
        if len(parsed) == 3 and not parsed[0] and not parsed[2]:
            return self._dereference(parsed[1], node, key)
        parts = [str(self._dereference(part, node, key)) if i % 2 else part for i, part in enumerate(parsed)]
        return "".join(parts)

    def _dereference(self, name: str, node: SourceValue, key: str, default: Any = _ABSENT) -> Any:
        """Return the value that `${name}` refers to. Leading dots make it relative to `key`."""
        path = name.replace("[", ".").replace("]", "")
        if dots := len(name) - len(name.lstrip(".")):
            path = ".".join([*key.split(".")[:-dots], path.lstrip(".")])
        found = self.get(path, _ABSENT)
        self._references.append((path, found))
        found = default if found is _ABSENT else found
        if found is _ABSENT:
            suggestion = spelling_hint(path, [*_all_keys(self.config), *self.names])
            env_hint = f"for an environment variable, write ${{oc.env:{name}}}"
            hint = suggestion if suggestion.endswith("?") else env_hint
            node.fail(f"${{{name}}} names no key", f"{hint}\n  {_ESCAPE_HINT}")
        self._characters_used += len(str(found))
        if self._characters_used > _MAX_CHARACTERS:
            node.fail(f"interpolation exceeds the limit of {_MAX_CHARACTERS >> 20} MiB of text in one cell")
        return found

    def _visit(self, tree: Any, node: SourceValue, key: str) -> Any:
        """Evaluate an OmegaConf parse tree."""
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_visitor import GrammarVisitor

        def decode(text: Any) -> Any:
            if text is None:
                return None
            return self._visit(_parse_tree(str(text), "singleElement", "VALUE_MODE"), node, key)

        resolvers: dict[str, Callable[..., Any]] = {
            "oc.env": functools.partial(_read_environment, self._environ, node),
            "oc.select": lambda name, default=None: self._dereference(str(name), node, key, default),
            "oc.decode": decode,
        }

        def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
            if name not in resolvers:
                node.fail(
                    f"there is no resolver {name!r}", f"{spelling_hint(name, resolvers)}\n  {_ESCAPE_HINT}"
                )
            return resolvers[name](*args)

        try:
            return GrammarVisitor(lambda name, _: self._dereference(name, node, key), call, None).visit(tree)
        except (OmegaConfBaseException, TypeError, ValueError, RecursionError) as error:
            raise ConfigError(node.where, f"cannot resolve {node.display}: {error}", _ESCAPE_HINT) from None


def _read_environment(
    environ: Mapping[str, str], node: SourceValue, name: Any, default: Any = _ABSENT
) -> str | None:
    value = environ.get(str(name), default)
    if value is _ABSENT:
        hint = f"set it, or write ${{oc.env:{name},DEFAULT}}"
        node.fail(f"the environment variable {name} is not set", hint)
    return None if value is None else str(value)


def _all_keys(config: Mapping[str, Any]) -> list[str]:
    nested = [
        f"{name}.{key}" for name, inner in config.items() if type(inner) is dict for key in _all_keys(inner)
    ]
    return [*config, *nested]
