"""The values of overrides, through Hydra's parser."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from antlr4 import CommonTokenStream, InputStream  # type: ignore[import-untyped]
from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from matrixrun.config import reader
from matrixrun.config.axis import MAX_CELLS
from matrixrun.config.node import Bare, Node
from matrixrun.core.errors import ConfigError

# One value of a sweep, in quotes or with nothing of the grammar in it.
_ITEM = re.compile(r""" *(?:'[^'\\]*'|"[^"\\]*"|[^\s,'"()\[\]{}\\][^,'"()\[\]{}\\]*) *""")


class _Visitor(HydraOverrideVisitor):
    """Keeps what was typed, where Hydra would turn `2.10` into 2.1, unless a function computes with it."""

    def visitPrimitive(self, ctx: Any) -> Any:
        value = super().visitPrimitive(ctx)
        parent = ctx.parentCtx
        while parent is not None:
            name = parent.getChild(0).getText() if isinstance(parent, OverrideParser.FunctionContext) else ""
            if name == "sort" and type(value) in (int, float) and str(value) != ctx.getText().strip():
                raise ValueError(f"sort would change {ctx.getText()} to {value}")
            if name not in ("", "choice", "shuffle", "tag", "str"):
                return value
            parent = parent.parentCtx
        if isinstance(value, int | float):
            return Bare(ctx.getText().strip())
        return Bare(value) if isinstance(value, str) else value


def read_values(
    key: str, text: str, where: str, options: Callable[[], list[str]]
) -> tuple[tuple[Node, ...], bool]:
    """The values that `key=text` gives, and whether they are a sweep."""
    try:
        value = _parse(text)
    except (HydraException, RecursionError, ValueError) as error:
        nodes = _outside_the_grammar(key, text, where, error)
        return nodes, len(nodes) > 1
    if not isinstance(value, types.Sweep | types.Glob):
        return (_node(value, where),), False
    values = _swept(value, where, options)
    if not values:
        raise ConfigError(where, "the sweep has no values")
    return tuple(_node(each, where) for each in values), True


def _parse(text: str) -> Any:
    lexer = OverrideLexer(InputStream(f"key={text}"))
    parser = OverrideParser(CommonTokenStream(lexer))
    for recognizer in (lexer, parser):
        recognizer.removeErrorListeners()
        recognizer.addErrorListener(HydraErrorListener())
    tree = parser.override()  # type: ignore[no-untyped-call]
    return _Visitor(create_functions()).visitValue(tree.value()) if tree.value() else ""


def _swept(value: Any, where: str, options: Callable[[], list[str]]) -> list[Any]:
    if isinstance(value, types.ChoiceSweep):
        return list(value.list)
    if isinstance(value, types.Glob):
        names = options()
        if not (chosen := value.filter(names)):
            hint = (
                f"it chooses from {', '.join(names)}"
                if names
                else "it works on suites, groups and named axes"
            )
            raise ConfigError(where, "the glob matches nothing", hint)
        return list(chosen)
    if not isinstance(value, types.RangeSweep):
        raise ConfigError(where, "an interval has no list of values", "use range(start,stop,step)")
    if not value.step:
        raise ConfigError(where, "the step of a range cannot be 0")
    if not ((value.stop or 0) - (value.start or 0)) / value.step <= MAX_CELLS:
        raise ConfigError(where, f"the range passes the limit of {MAX_CELLS:,} cells")
    # Hydra's steps gather binary noise, which would put 0.30000000000000004 in an id.
    return [float(f"{each:.12g}") if isinstance(each, float) else each for each in value.range()]


def _node(value: Any, where: str, depth: int = 0) -> Node:
    if depth > reader.MAX_DEPTH:
        raise ConfigError(where, f"is nested deeper than the limit of {reader.MAX_DEPTH} levels")
    if isinstance(value, types.Sweep | types.Glob):
        raise ConfigError(where, "a sweep cannot be inside another value")
    if isinstance(value, list):
        return Node([_node(each, where, depth + 1) for each in value], where)
    if isinstance(value, dict):
        return Node({str(name): _node(each, where, depth + 1) for name, each in value.items()}, where)
    return Node.of(value.text if isinstance(value, types.QuotedString) else value, where)


def _outside_the_grammar(key: str, text: str, where: str, error: Exception) -> tuple[Node, ...]:
    """Hydra refuses `=`, `#`, accents and JSON. Where only one reading is possible, take it."""
    parts = [part.strip() for part in text.split(",")]
    grammar = r"""['"()\[\]{}\\]""" if len(parts) > 1 else r"""^\s*(?:['"\[{]|\w+\()|\\"""
    if all(parts) and not re.search(grammar, text):
        return tuple(Node(Bare(part), where) for part in parts)
    if len(items := _ITEM.findall(text)) > 1 and ",".join(items) == text:
        words = [item.strip() for item in items]
        return tuple(Node(word[1:-1] if word[0] in "'\"" else Bare(word), where) for word in words)
    if text.startswith(("[", "{")) and "#" not in text:
        try:
            return (_placed(reader.parse(text, where), where),)
        except (ConfigError, UnicodeError):
            pass
    quoted = types.QuotedString(text, types.Quote.single).with_quotes()
    typed = f"{key}={quoted}"
    pasted = shlex.quote(typed) if re.search(r'["$`\\!]', typed) else f'"{typed}"'
    detail = str(error).partition(" expecting")[0][:160] or "it has a character that needs quotes"
    raise ConfigError(where, f"cannot be parsed: {detail}", f"if the value is plain text, write {pasted}")


def _placed(node: Node, where: str) -> Node:
    if isinstance(node.value, list):
        return Node([_placed(each, where) for each in node.value], where)
    if isinstance(node.value, dict):
        return Node({name: _placed(each, where) for name, each in node.value.items()}, where)
    return Node(node.value, where)
