"""Lets OmegaConf evaluate an interpolation against a cell, without copying the cell into a DictConfig.

Building a DictConfig costs milliseconds. A view costs nothing until OmegaConf reads an entry, and each read
goes through the caller, which thereby learns what the result depends on.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from omegaconf import AnyNode, Container, DictConfig, ListConfig, Node, OmegaConf
from omegaconf.errors import GrammarParseError
from omegaconf.grammar_parser import parse
from omegaconf.grammar_visitor import GrammarVisitor

from matrixrun.config.escaping import escape_interpolation

KeyPath = tuple[str, ...]

_FRAMES_PER_EVALUATION = 60


class Reader(Protocol):
    """What a view reads from."""

    resolver_cache: dict[str, Any]  # Where OmegaConf keeps the results of resolvers that have `use_cache`.

    def read(self, path: KeyPath) -> Any:
        """Return the value at a path, in which a mapping may be unresolved. Raise KeyError if it has none."""

    def list_keys(self, path: KeyPath) -> list[str]:
        """Return the keys of the mapping at a path."""

    def call(self, name: str, arguments: tuple[Any, ...], registered: Callable[..., Any] | None) -> Any:
        """Call a resolver. `registered` is the one that OmegaConf has under that name."""


@functools.cache
def parse_template(text: str) -> Any:
    """Return OmegaConf's parse tree of a text, or raise ValueError."""
    try:
        return parse(text)
    except (GrammarParseError, RecursionError) as error:
        raise ValueError(str(error).partition(" expecting")[0][:120]) from None


def fill_template(text: str, evaluate: Callable[[Any], Any]) -> Any:
    """Replace each outermost `${...}` with what `evaluate` returns for its parse tree."""
    return _TemplateVisitor(evaluate).visit(parse_template(text))


def evaluate(tree: Any, key: KeyPath, reader: Reader) -> Any:
    """Evaluate one `${...}` in the value of a key, and return the result as JSON."""
    parent = _View((), None, reader)
    for length in range(1, len(key)):
        parent = _View(key[:length], parent, reader)
    # An interpolation that refers to another calls this function again, and the caller limits that depth.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _FRAMES_PER_EVALUATION)
    try:
        return _to_json(parent.resolve_parse_tree(tree, node=AnyNode(None, key[-1], parent), key=key[-1]))
    finally:
        sys.setrecursionlimit(limit)


def resolver_names() -> list[str]:
    return list(DictConfig._resolvers)


class _TemplateVisitor(GrammarVisitor):
    def __init__(self, evaluate: Callable[[Any], Any]) -> None:
        self._evaluate = evaluate

    def visitInterpolation(self, ctx: Any) -> Any:
        return self._evaluate(ctx)


class _View(DictConfig):
    """One mapping of a cell."""

    def __init__(self, path: KeyPath, parent: DictConfig | None, reader: Reader) -> None:
        super().__init__(None, key=path[-1] if path else None, parent=parent)
        self.__dict__["_content"] = _Entries(self, path, reader)
        self._metadata.resolver_cache = reader.resolver_cache

    def _get_full_key(self, key: Any) -> str:
        """OmegaConf's own reads the entry, which may be the one that is being resolved."""
        return ".".join([*self.__dict__["_content"].path, *([] if key in (None, "") else [str(key)])])

    def _evaluate_custom_resolver(
        self, key: Any, node: Node, inter_type: str, inter_args: tuple[Any, ...], inter_args_str: KeyPath
    ) -> Any:
        call_registered = super()._evaluate_custom_resolver

        def registered(*arguments: Any) -> Any:
            return call_registered(key, node, inter_type, arguments, inter_args_str)

        reader = self.__dict__["_content"].reader
        return reader.call(inter_type, inter_args, registered if OmegaConf.has_resolver(inter_type) else None)


class _Entries(Mapping[str, Node], dict[str, Node]):  # type: ignore[misc, metaclass]
    """The content of a view. It derives from dict only because OmegaConf asserts that type."""

    def __init__(self, view: _View, path: KeyPath, reader: Reader) -> None:
        self.view, self.path, self.reader = view, path, reader

    def __getitem__(self, name: str) -> Node:
        path = (*self.path, str(name))
        value = self.reader.read(path)
        if isinstance(value, dict):
            return _View(path, self.view, self.reader)
        node_type = ListConfig if isinstance(value, list) else AnyNode
        return node_type(_escape(value), key=name, parent=self.view)

    def __iter__(self) -> Iterator[str]:
        return iter(self.reader.list_keys(self.path))

    def __len__(self) -> int:
        return len(self.reader.list_keys(self.path))


def _escape(value: Any) -> Any:
    """Keep OmegaConf from reading `${` and `???` in a value that is already resolved."""
    if isinstance(value, list):
        return [_escape(item) for item in value]
    if isinstance(value, dict):
        return {name: _escape(item) for name, item in value.items()}
    if value == "???":
        return """${oc.decode:'"?"'}??"""
    return escape_interpolation(value) if isinstance(value, str) else value


def _to_json(value: Any) -> Any:
    if isinstance(value, Container):
        value = OmegaConf.to_container(value, resolve=True)
    elif isinstance(value, Node):
        value = value._value()
    if isinstance(value, dict):
        return {str(name): _to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a config cannot hold a value of type {type(value).__name__}")
