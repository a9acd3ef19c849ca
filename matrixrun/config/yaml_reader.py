"""Reads a YAML file into values that remember their line.

The tree is built from the parser's events because a YAML loader would convert `2.10`, `no` and `1:30` to
other types, drop duplicate keys silently, and build a huge tree before any size limit could apply.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.core.errors import ConfigError
from matrixrun.core.files import open_regular_file

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 50
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 64 * 2**20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
# Text pasted from a web page or a document may hold spaces that YAML treats as letters.
_SPECIAL_SPACES = "\xa0\u2002\u2003\u2009\u200b\u202f\u3000"
_SPECIAL_INDENT = re.compile(f"^[ -]*[{_SPECIAL_SPACES}]|:[{_SPECIAL_SPACES}]")
_PACKAGE_HEADER = re.compile(r"\A(?:\s*(?:#.*|---)\n)*?\s*#\s*@package[ \t]+(\S+)")
_ACCIDENTAL_COMMENT = re.compile(r"\s*(#(?:\d|[0-9a-fA-F]{6}\b).*)")  # An issue number or a colour.
_COMPLETE_VALUE = re.compile(r"[\d.]+\w{0,3}|true|false")  # No `#` could be a part of these values.
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_HINT = 'put the value in quotes, as in ">=2", "!=mp", "*-7b", "${vars.n}" or "a: b"'


@dataclass(frozen=True)
class Document:
    """One parsed YAML file."""

    root: SourceValue
    package: str | None  # The name in its `# @package` header.


def read_yaml(path: Path, name: str) -> Document:
    """Read a YAML file. Errors refer to it as `name`."""
    try:
        with open_regular_file(path) as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(name, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        problem = f"is larger than the limit of {MAX_BYTES >> 20} MiB"
        raise ConfigError(name, problem, "keep prompts in a file of their own, named by workload.data")
    text = _decode(data, name)
    header = _PACKAGE_HEADER.match(text[:4096])
    return Document(parse_yaml(text, name), header[1] if header else None)


def parse_yaml(text: str, name: str) -> SourceValue:
    if found := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, found.start()) + 1
        hint = f'remove it, or write "\\u{ord(found[0]):04x}" in double quotes'
        raise ConfigError(f"{name}:{line}", f"contains the control character U+{ord(found[0]):04X}", hint)
    builder = _TreeBuilder(text, name)
    try:
        return builder.read_document()
    except yaml.MarkedYAMLError as error:
        raise builder.to_config_error(error) from None


def _decode(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"is not {error.encoding.upper()} text (byte 0x{error.object[error.start]:02x})"
        raise ConfigError(f"{name}:{line}", problem, "save the file as UTF-8") from None
    return re.sub(r"\r\r?\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


@dataclass(frozen=True)
class _Anchor:
    """An anchored value and its size, which counts towards the limits at every alias."""

    node: SourceValue
    values: int
    characters: int
    height: int


class _TreeBuilder:
    """Builds a tree from YAML events, enforcing the size limits as it goes."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.lines = re.split("[\n\x85\u2028\u2029]", text)
        self.events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self.anchors: dict[str, _Anchor] = {}
        self.values = self.characters = self.max_depth = 0
        self.line, self.where = 0, f"{name}:1"

    def read_document(self) -> SourceValue:
        root = SourceValue(None, self.where)
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                found = self.read_node(next(self.events), 0)
                if found.value is not None and root.value is not None:
                    hint = "remove the `---` above, or split the file"
                    found.fail("a second YAML document starts here", hint)
                root = root if found.value is None else found
        return root

    def read_node(self, event: Any, depth: int) -> SourceValue:
        # The values on one line share one location string, which saves memory in long lists.
        if event.start_mark.line != self.line:
            self.line = event.start_mark.line
            self.where = f"{self.name}:{self.line + 1}"
        where = self.where
        if isinstance(event, yaml.AliasEvent):
            anchor = self.anchors.get(event.anchor or "")
            if anchor is None:
                raise ConfigError(where, f"*{event.anchor} does not refer to an earlier anchor", _QUOTE_HINT)
            self.add_to_totals(anchor.values, anchor.characters, depth + anchor.height)
            return anchor.node
        if event.tag not in (None, "tag:yaml.org,2002:str", "tag:yaml.org,2002:map", "tag:yaml.org,2002:seq"):
            problem = f"YAML reads {event.tag!r} as a tag, and tags are not supported"
            raise ConfigError(where, problem, _QUOTE_HINT)
        values, characters, max_depth = self.values, self.characters, self.max_depth
        self.max_depth = depth
        self.add_to_totals(1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            node = SourceValue(self.read_scalar(event), where, blank=not event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self.read_node(item, depth + 1) for item in self.events_until(yaml.SequenceEndEvent)]
            node = SourceValue(items, where)
        else:
            node = SourceValue(self.read_mapping(depth + 1), where)
        if event.anchor:
            size = (self.values - values, self.characters - characters, self.max_depth - depth)
            self.anchors[event.anchor] = _Anchor(node, *size)
        self.max_depth = max(max_depth, self.max_depth)
        return node

    def events_until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event

    def add_to_totals(self, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        self.max_depth = max(self.max_depth, depth)
        if depth > MAX_DEPTH:
            raise ConfigError(self.where, TOO_DEEP)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB of text"
            raise ConfigError(self.where, f"with its aliases expanded, the file exceeds the limit of {limit}")

    def read_scalar(self, event: Any) -> str | None:
        text: str = event.value
        if event.style == ">" and not text.strip():
            problem = "the value is empty, because YAML reads > as the start of a block"
            raise ConfigError(self.where, problem, _QUOTE_HINT)
        if event.style or event.tag:
            return text
        comment = _ACCIDENTAL_COMMENT.match(self.rest_of_line(event))
        if comment and not _COMPLETE_VALUE.fullmatch(text):
            hint = "put the whole value in quotes, or if it is a comment, put a space after the #"
            raise ConfigError(self.where, f"YAML would drop {comment[1][:40]!r} as a comment", hint)
        return None if text in _NULLS else Unquoted(text.rstrip(_SPECIAL_SPACES))

    def reason_with_comment(self, event: Any) -> SourceValue | None:
        """Read an unquoted `reason` that a comment follows. Return None for any other value.

        A comment that cuts a reason short should not stop a run, so `check` reports it instead. A comment
        that looks like an issue number stays in the text.
        """
        is_unquoted = isinstance(event, yaml.ScalarEvent) and not (event.style or event.tag or event.anchor)
        rest = self.rest_of_line(event).rstrip()
        if not (is_unquoted and event.value and rest.lstrip().startswith("#")):
            return None
        text = event.value + (rest if _ACCIDENTAL_COMMENT.match(rest) else "")
        return SourceValue(Unquoted(text), self.where, comment=rest.lstrip())

    def rest_of_line(self, event: Any) -> str:
        end = event.end_mark
        return self.lines[end.line][end.column : end.column + 200] if end.line < len(self.lines) else ""

    def read_mapping(self, depth: int) -> dict[str, SourceValue]:
        explicit: dict[str, SourceValue] = {}
        merged: dict[str, SourceValue] = {}
        for event in self.events_until(yaml.MappingEndEvent):
            key = self.read_node(event, depth)
            if not isinstance(key.value, str) and not getattr(event, "value", ""):
                key.fail(f"a key must be text, not {key.display}", _QUOTE_HINT)
            name = str(key.value or event.value)
            if _SPECIAL_INDENT.search(name) and isinstance(key.value, Unquoted):
                key.fail("the line contains a no-break or other special space", "use plain spaces")
            value_event = next(self.events)
            reason = self.reason_with_comment(value_event) if name == "reason" else None
            value = reason or self.read_node(value_event, depth)
            if value.blank and value.value is None and not self.rest_of_line(event).lstrip().startswith(":"):
                hint = "write `key: value` with a space after the colon, and quote text that holds a comma"
                key.fail(f"{name[:60]!r} is read as a key with no value", hint)
            if name == "<<" and isinstance(key.value, Unquoted):
                for source in value.items():
                    for merged_name, entry in source.entries("what << merges").items():
                        merged.setdefault(merged_name, replace(entry, is_merged=True))
            elif name in explicit:
                key.fail(f"the key {name!r} is written twice", f"it is also at {explicit[name].where}")
            else:
                explicit[name] = value if value.where is key.where else replace(value, where=key.where)
        return {name: entry for name, entry in merged.items() if name not in explicit} | explicit

    def to_config_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        """Turn a YAML syntax error into one that names the line at fault and suggests a fix."""
        line_index = error.problem_mark.line if error.problem_mark else 0
        if "nesting depth" in (error.problem or ""):  # The scanner looks ahead, and has a limit of its own.
            return ConfigError(f"{self.name}:{line_index + 1}", TOO_DEEP)
        context_line = error.context_mark.line if error.context_mark else line_index
        # An unclosed quote or a missing colon is noticed lines after the mistake.
        if re.search("quoted scalar|simple key|flow", error.context or ""):
            line_index = context_line
        if line_index and _SPECIAL_INDENT.search(self.lines[min(line_index, len(self.lines)) - 1]):
            line_index -= 1
        line = self.lines[min(line_index, len(self.lines) - 1)]
        if re.match(r" *\t", line):
            hint = "indent with spaces, not tabs"
        elif _SPECIAL_INDENT.search(line):
            hint = "the line contains a no-break or other special space: use plain spaces"
        elif line.startswith("```"):
            hint = "remove the lines of the Markdown fence"
        elif re.match(r"<{7}|={7}|>{7}", line):
            hint = "the file contains an unresolved merge conflict"
        elif "escape" in (error.problem or "") or "hexdecimal" in (error.problem or ""):
            hint = "a backslash needs 'single quotes'"
        elif re.search(r"[:\[,-] *[>!*@`%&?]|\$\{|: .*: ", line):
            hint = _QUOTE_HINT
        else:
            hint = "check the indentation, the brackets and the quotes"
        problem = f"not valid YAML: {error.problem} in {line.strip()[:80]!r}"
        return ConfigError(f"{self.name}:{line_index + 1}", problem, hint)
