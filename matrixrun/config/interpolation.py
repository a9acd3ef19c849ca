"""`${...}` as in OmegaConf, whose parser handles all but plain references.

Resolving through a DictConfig costs about a millisecond a cell, so templates are parsed once and read
from plain dicts.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from matrixrun.config.node import Bare, Node
from matrixrun.config.values import Type
from matrixrun.core.errors import ConfigError, nearest

MAX_CHARACTERS = 2**20
MAX_CHAIN = 50

_REFERENCE = re.compile(r"\$\{([A-Za-z_][\w.-]*)\}")
_ESCAPE = "for the text itself, write \\${ in place of ${ (in YAML's double quotes, \\\\${)"
_ABSENT: Any = object()


@dataclass(frozen=True, slots=True)
class Deferred:
    """A value that can be read only once the rest of its cell is known.

    `last` holds what it last referred to and what came of it, so that cells that agree share one value.
    """

    node: Node
    key: str
    type: Type
    last: list[tuple[list[tuple[str, Any]], Any]] = field(default_factory=list, compare=False)


def is_deferred(node: Node) -> bool:
    """Whether it holds an interpolation. A malformed one is an error now, not in some later cell."""
    if isinstance(node.value, str):
        if "${" not in node.value:
            return False
        try:
            _parsed(node.value)
        except ValueError as error:
            node.fail(f"{node.shown} is not a valid interpolation: {error}", _ESCAPE)
        return True
    inner = node.value.values() if isinstance(node.value, dict) else node.value or ()
    return sum(map(is_deferred, inner)) > 0


def is_missing(node: Node) -> bool:
    return isinstance(node.value, Bare) and node.value == "???"


@functools.cache
def _parsed(text: str) -> Any:
    """Text and references in turn, or where that is not enough, OmegaConf's parse tree."""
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
    """Reads a config that holds Deferred values, resolving only those asked for.

    `names` are what `${...}` can name beside the config: the suite, the case, paired axes.
    """

    def __init__(self, config: Mapping[str, Any], names: Mapping[str, Any]) -> None:
        self.config = config
        self.names = names
        self._done: dict[str, Any] = {}
        self._chain: list[Deferred] = []
        self._seen: list[tuple[str, Any]] = []
        self._spent = 0

    def get(self, key: str, default: Any = None) -> Any:
        found: Any = self.config
        for part in key.split("."):
            if type(found) is Deferred:
                found = self.resolve(found)
            if type(found) is dict and part in found:
                found = found[part]
            elif type(found) is list and part.isdecimal() and int(part) < len(found):
                found = found[int(part)]
            else:
                return self.names.get(key, default)
        if found is None and key == "driver":
            return _implied_driver(self.config)
        return self.resolve(found)

    def resolve(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self.resolve(each) for name, each in value.items()}
        if type(value) is not Deferred:
            return value
        if value.key not in self._done:
            self._done[value.key] = self._read(value)
        return self._done[value.key]

    def _read(self, value: Deferred) -> Any:
        if is_missing(value.node):
            hint = f"give it one, as in {value.key}=VALUE; for the text itself, write '???' in quotes"
            value.node.fail(f"{value.key} is ???, which asks for a value", hint)
        keys = [each.key for each in self._chain]
        if value.key in keys:
            value.node.fail(f"interpolation goes in a circle: {' -> '.join([*keys, value.key])}")
        if len(keys) >= MAX_CHAIN:
            value.node.fail(f"interpolations refer to each other more than {MAX_CHAIN} deep")
        self._chain.append(value)
        if not value.last or any(self.get(path, _ABSENT) is not seen for path, seen in value.last[0][0]):
            outer, self._seen = self._seen, []
            result = value.type.read(self._substitute(value.node, value.key), value.key)
            value.last[:] = [(self._seen, result)]
            self._seen = outer
        self._chain.pop()
        return value.last[0][1]

    def _substitute(self, node: Node, key: str) -> Node:
        value = node.value
        if isinstance(value, list):
            value = [self._substitute(each, f"{key}.{index}") for index, each in enumerate(value)]
        elif isinstance(value, dict):
            value = {name: self._substitute(each, f"{key}.{name}") for name, each in value.items()}
        elif value is not None and "${" in value:
            return Node.of(self._evaluate(node, key), node.where)
        else:
            return node
        return Node(value, node.where)

    def _evaluate(self, node: Node, key: str) -> Any:
        parsed = _parsed(node.value)
        if not isinstance(parsed, list):
            return self._visit(parsed, node, key)
        if len(parsed) == 3 and not parsed[0] and not parsed[2]:
            return self._refer(parsed[1], node, key)
        return "".join(
            [str(self._refer(part, node, key)) if i % 2 else part for i, part in enumerate(parsed)]
        )

    def _refer(self, name: str, node: Node, key: str, default: Any = _ABSENT) -> Any:
        path = name.replace("[", ".").replace("]", "")
        if dots := len(name) - len(name.lstrip(".")):
            path = ".".join([*key.split(".")[:-dots], path.lstrip(".")])
        self._seen.append((path, found := self.get(path, _ABSENT)))
        found = default if found is _ABSENT else found
        if found is _ABSENT:
            near = nearest(path, [*_dotted(self.config), *self.names])
            variable = f"for an environment variable, write ${{oc.env:{name}}}"
            node.fail(f"${{{name}}} names no key", f"{near if near.endswith('?') else variable}\n  {_ESCAPE}")
        self._spent += len(str(found))
        if self._spent > MAX_CHARACTERS:
            node.fail(f"interpolation passes the limit of {MAX_CHARACTERS >> 20} MiB of text in one cell")
        return found

    def _visit(self, tree: Any, node: Node, key: str) -> Any:
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_visitor import GrammarVisitor

        def decode(text: Any) -> Any:
            if text is None:
                return None
            return self._visit(_parse_tree(str(text), "singleElement", "VALUE_MODE"), node, key)

        resolvers: dict[str, Callable[..., Any]] = {
            "oc.env": functools.partial(_variable, node),
            "oc.select": lambda name, default=None: self._refer(str(name), node, key, default),
            "oc.decode": decode,
        }

        def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
            if name not in resolvers:
                node.fail(f"there is no resolver {name!r}", f"{nearest(name, resolvers)}\n  {_ESCAPE}")
            return resolvers[name](*args)

        try:
            return GrammarVisitor(lambda name, _: self._refer(name, node, key), call, None).visit(tree)
        except (OmegaConfBaseException, TypeError, ValueError, RecursionError) as error:
            raise ConfigError(node.where, f"cannot resolve {node.shown}: {error}", _ESCAPE) from None


def _implied_driver(config: Mapping[str, Any]) -> str:
    if config["command"]:
        return "command"
    if config["function"]:
        return "python"
    return "pytest" if config["pytest"]["tests"] or config["pytest"]["test"] else "vllm"


def _variable(node: Node, name: Any, default: Any = _ABSENT) -> str | None:
    value = os.environ.get(str(name), default)
    if value is _ABSENT:
        node.fail(
            f"the environment variable {name} is not set", f"set it, or write ${{oc.env:{name},DEFAULT}}"
        )
    return None if value is None else str(value)


def _dotted(config: Mapping[str, Any]) -> list[str]:
    nested = [
        f"{name}.{key}" for name, inner in config.items() if type(inner) is dict for key in _dotted(inner)
    ]
    return [*config, *nested]
