"""Parses the values of command-line overrides with Hydra's grammar."""

import re
from collections.abc import Callable
from typing import Any

from antlr4 import CommonTokenStream, InputStream  # type: ignore[import-untyped]
from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from matrixrun.config import yaml_reader
from matrixrun.config.axis import MAX_CELLS
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.core import shell
from matrixrun.core.errors import ConfigError

# One value of a sweep: either quoted, or free of the grammar's special characters.
_SWEEP_ITEM = re.compile(r""" *(?:'[^'\\]*'|"[^"\\]*"|[^\s,'"()\[\]{}\\][^,'"()\[\]{}\\]*) *""")


class _TextKeepingVisitor(HydraOverrideVisitor):
    """Keeps numbers as typed, unless a function computes with them. Hydra would turn `2.10` into 2.1."""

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
            return Unquoted(ctx.getText().strip())
        return Unquoted(value) if isinstance(value, str) else value


def parse_values(
    key: str, text: str, where: str, list_options: Callable[[], list[str]]
) -> tuple[tuple[SourceValue, ...], bool]:
    """Return the values in `key=text`, and whether they are a sweep."""
    try:
        value = _parse(text)
    except (HydraException, RecursionError, ValueError) as error:
        nodes = _parse_leniently(key, text, where, error)
        return nodes, len(nodes) > 1
    if not isinstance(value, types.Sweep | types.Glob):
        return (_wrap(value, where),), False
    values = _sweep_values(value, where, list_options)
    if not values:
        raise ConfigError(where, "the sweep has no values")
    return tuple(_wrap(item, where) for item in values), True


def _parse(text: str) -> Any:
    lexer = OverrideLexer(InputStream(f"key={text}"))
    parser = OverrideParser(CommonTokenStream(lexer))
    for recognizer in (lexer, parser):
        recognizer.removeErrorListeners()
        recognizer.addErrorListener(HydraErrorListener())
    tree = parser.override()  # type: ignore[no-untyped-call]
    return _TextKeepingVisitor(create_functions()).visitValue(tree.value()) if tree.value() else ""


def _sweep_values(value: Any, where: str, list_options: Callable[[], list[str]]) -> list[Any]:
    """List the values of a choice, a glob or a range."""
    if isinstance(value, types.ChoiceSweep):
        return list(value.list)
    if isinstance(value, types.Glob):
        names = list_options()
        if not (chosen := value.filter(names)):
            candidates = ", ".join(names) or "suites, a group's options or the values of a paired axis"
            raise ConfigError(where, "the glob matches nothing", f"it chooses from {candidates}")
        return list(chosen)
    if not isinstance(value, types.RangeSweep):
        raise ConfigError(where, "an interval has no list of values", "use range(start,stop,step)")
    if not value.step:
        raise ConfigError(where, "the step of a range cannot be 0")
    if not ((value.stop or 0) - (value.start or 0)) / value.step <= MAX_CELLS:
        raise ConfigError(where, f"the range exceeds the limit of {MAX_CELLS:,} cells")
    # Hydra accumulates rounding errors, which would put 0.30000000000000004 in a cell's id.
    return [float(f"{item:.12g}") if isinstance(item, float) else item for item in value.range()]


def _wrap(value: Any, where: str, depth: int = 0) -> SourceValue:
    if depth > yaml_reader.MAX_DEPTH:
        raise ConfigError(where, yaml_reader.TOO_DEEP)
    if isinstance(value, types.Sweep | types.Glob):
        raise ConfigError(where, "a sweep cannot be inside another value")
    if isinstance(value, list):
        return SourceValue([_wrap(item, where, depth + 1) for item in value], where)
    if isinstance(value, dict):
        return SourceValue({str(name): _wrap(item, where, depth + 1) for name, item in value.items()}, where)
    return SourceValue.from_json(value.text if isinstance(value, types.QuotedString) else value, where)


def _parse_leniently(key: str, text: str, where: str, error: Exception) -> tuple[SourceValue, ...]:
    """Parse text that Hydra rejects, such as `=`, `#`, accents and JSON, if it has only one meaning."""
    parts = [part.strip() for part in text.split(",")]
    grammar_syntax = r"""['"()\[\]{}\\]""" if len(parts) > 1 else r"""^\s*(?:['"\[{]|\w+\()|\\"""
    if all(parts) and not re.search(grammar_syntax, text):
        return tuple(SourceValue(Unquoted(part), where) for part in parts)
    if len(items := _SWEEP_ITEM.findall(text)) > 1 and ",".join(items) == text:
        words = [item.strip() for item in items]
        return tuple(SourceValue(word[1:-1] if word[0] in "'\"" else Unquoted(word), where) for word in words)
    if text.startswith(("[", "{")) and "#" not in text:
        try:
            return (_relocate(yaml_reader.parse_yaml(text, where), where),)
        except (ConfigError, UnicodeError):
            pass
    quoted = types.QuotedString(text, types.Quote.single).with_quotes()
    argument = f"{key}={quoted}"
    detail = str(error).partition(" expecting")[0][:160] or "it has a character that needs quotes"
    hint = f"if the value is plain text, write {shell.quote(argument)}"
    raise ConfigError(where, f"cannot be parsed: {detail}", hint)


def _relocate(node: SourceValue, where: str) -> SourceValue:
    """Give a value and everything inside it this location."""
    if isinstance(node.value, list):
        return SourceValue([_relocate(item, where) for item in node.value], where)
    if isinstance(node.value, dict):
        return SourceValue({name: _relocate(item, where) for name, item in node.value.items()}, where)
    return SourceValue(node.value, where)
