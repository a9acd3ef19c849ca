"""Reads `conf/causes`: the patterns with which the log analyser recognises wrappers, noise and kinds."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matrixrun.config.search_path import SUFFIXES
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import check_fields
from matrixrun.config.yaml_reader import read_yaml
from matrixrun.core.cause import KINDS
from matrixrun.core.errors import spelling_hint
from matrixrun.diagnose.patterns import EFFECTS, KIND_CONDITIONS, PATTERN_LISTS, compile_pattern


def load_causes(conf_dirs: Sequence[Path]) -> dict[str, Any]:
    """Return the JSON data for `ErrorPatterns` from all folders. An earlier folder's kinds go first."""
    readers: dict[str, Callable[[SourceValue], Any]] = {
        **dict.fromkeys(PATTERN_LISTS, _read_pattern),
        "messages": _read_message,
        "kinds": _read_kind,
    }
    data: dict[str, list[Any]] = {key: [] for key in readers}
    for conf_dir in conf_dirs:
        for path in sorted((conf_dir / "causes").glob("*")):
            if path.suffix not in SUFFIXES or path.name.startswith("."):
                continue
            name = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            entries = read_yaml(path, str(name)).root.entries("a file of causes")
            check_fields(entries, list(data), "a file of causes")
            for key, node in entries.items():
                data[key] += map(readers[key], node.items())
    return data


def _read_message(node: SourceValue) -> dict[str, str]:
    entries = node.entries("an entry of `messages`")
    check_fields(entries, ("type", "text", "match", "effect"), "an entry of `messages`")
    if not {"type", "text"} <= entries.keys():
        hint = "for example: {type: LicenceError, text: licence has expired}"
        node.fail("an entry of `messages` needs `type` and `text`", hint)
    if (effect := entries.get("effect")) and effect.value not in EFFECTS:
        effect.fail(f"{effect.display} is not an effect", f"use {', '.join(EFFECTS)}")
    entry = {key: _read_pattern(value) for key, value in entries.items()}
    if entry["text"][0] == entry["text"][-1] == "/":
        entries["text"].fail("`text` is plain text, not a /regex/", "put the regex in `match`")
    return entry


def _read_kind(node: SourceValue) -> dict[str, Any]:
    entries = dict(node.entries("an entry of `kinds`"))
    check_fields(entries, ("kind", *KIND_CONDITIONS), "an entry of `kinds`")
    kind = entries.pop("kind", None)
    if kind is None or not entries:
        hint = "for example: {kind: network, error: StorageUnavailable}"
        node.fail(f"an entry of `kinds` needs `kind` and one of {', '.join(KIND_CONDITIONS)}", hint)
    if kind.value not in KINDS:
        kind.fail(f"{kind.display} is not a kind", spelling_hint(str(kind.value), KINDS))
    conditions = {
        key: [_read_pattern(item) for item in value.items() or [value]] for key, value in entries.items()
    }
    return {"kind": str(kind.value), **conditions}


def _read_pattern(node: SourceValue) -> str:
    if not isinstance(node.value, str):
        hint = "put it in 'single quotes' if it holds a colon or starts with a bracket"
        node.fail(f"a pattern is text or a /regex/, not {node.display}", hint)
    try:
        compiled = compile_pattern(node.value)
    except (re.error, OverflowError, RecursionError) as error:
        hint = "leave out the slashes to match plain text"
        node.fail(f"{node.display} is not a valid regex: {error}", hint)
    if not node.value.strip() or all(map(compiled.search, ("", "AnyError: any", "site-packages/any.py"))):
        node.fail(f"{node.display} would match every error")
    return str(node.value)
