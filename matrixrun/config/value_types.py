"""The value types of config keys. Each one validates what was written and converts it to JSON."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.core import shell
from matrixrun.core.errors import did_you_mean, spelling_hint
from matrixrun.core.quantity import parse_duration, parse_size

_NUMBER = re.compile(r"[-+]?(?:\d{1,40}(?:_\d{3})*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?", re.ASCII)
_SMALL_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE]-\d{1,2}", re.ASCII)
_PADDED_FRACTION = re.compile(r"-?(?:0\.\d+|\d+\.0+)", re.ASCII)
# YAML 1.1 reads these as numbers, though they may be meant as text: 2.10, 010, 1:30, 0x1f, .inf
_AMBIGUOUS_NUMBER = re.compile(
    r"[-+]?(?:\d+\.\d+0|0\d+|\d+(?::[0-5]?\d)+|0x[\da-f]+|\.inf|\.nan)", re.IGNORECASE
)
_BOOLEANS = {"true": True, "false": False}
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
_COVERAGE_STRENGTHS = {"full": None, "pairwise": 2}


@dataclass(frozen=True)
class ValueType:
    """How the values of a key are read."""

    read: Callable[[SourceValue, str], Any]  # Takes the value and its key, which errors name.
    schema: Mapping[str, Any]  # The JSON Schema of what may be written.
    is_text: bool = False  # Whether every value is text.


def _scalar(expected: str, parse: Callable[[str], Any], schema: Mapping[str, Any]) -> ValueType:
    """Make a type from a parser that returns None for bad text. `expected` describes the valid values."""

    def read(node: SourceValue, key: str) -> Any:
        value = parse(node.value) if isinstance(node.value, str) else None
        if value is None:
            is_list = isinstance(node.value, list)
            hint = "several values make an axis: put the key under `matrix`, or sweep it with -m"
            node.fail(f"{key} must be {expected}, not {node.display}", hint if is_list else None)
        return value

    return ValueType(read, schema)


def _parse_number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    return float(text) if any(char in text for char in ".eE") else int(text)


def optional(inner: ValueType) -> ValueType:
    def read(node: SourceValue, key: str) -> Any:
        return None if node.value is None else inner.read(node, key)

    return ValueType(read, {"anyOf": [inner.schema, {"type": "null"}]}, inner.is_text)


def integer(minimum: int, maximum: int | None = None) -> ValueType:
    def parse(text: str) -> int | None:
        value = _parse_number(text)
        in_range = value is not None and minimum <= value <= (maximum or value)
        return int(value) if value is not None and in_range and value == int(value) else None

    expected, schema = f"a whole number, at least {minimum}", {"type": "integer", "minimum": minimum}
    if maximum:
        return _scalar(f"{expected} and at most {maximum}", parse, {**schema, "maximum": maximum})
    return _scalar(expected, parse, schema)


def number(expected: str, is_allowed: Callable[[float], bool]) -> ValueType:
    def parse(text: str) -> float | None:
        value = _parse_number(text)
        return value if value is not None and is_allowed(value) else None

    return _scalar(expected, parse, {"type": "number", "minimum": 0})


def size(*words: str, min_plain_bytes: int = 2**20) -> ValueType:
    """A size in bytes, or one of `words`. A small plain number is refused: `20` never means 20 bytes."""

    def parse(text: str) -> int | str | None:
        if (plain := _parse_number(text)) is not None:
            return int(plain) if plain >= min_plain_bytes or plain == 0 else None
        return text if text in words else parse_size(text)

    expected = " or ".join(("a size with its unit, such as 20GiB or 512MiB", *words))
    return _scalar(expected, parse, {"type": ["string", "number"]})


def _parse_seconds(text: str) -> float | None:
    if (value := _parse_number(text)) is None:
        return parse_duration(text)
    return value if value >= 0 else None


def choice(*options: str) -> ValueType:
    def read(node: SourceValue, key: str) -> str:
        if node.value not in options:
            problem = f"{key} must be one of {', '.join(options)}, not {node.display}"
            typed = str(node.value).lower()
            node.fail(problem, did_you_mean("cuda" if typed == "gpu" else typed, options))
        return str(node.value)

    return ValueType(read, {"enum": list(options)}, is_text=True)


def _parse_function_name(text: str) -> str | None:
    return str(text) if re.fullmatch(r"[\w./-]+:[\w.]+", text) else None


def list_of(inner: ValueType) -> ValueType:
    def read(node: SourceValue, key: str) -> list[Any]:
        return [inner.read(item, f"each item of {key}") for item in node.items()]

    return ValueType(read, {"anyOf": [{"type": ["array", "null"], "items": inner.schema}, inner.schema]})


def _read_text(node: SourceValue, key: str) -> str:
    if not isinstance(node.value, str):
        node.fail(f"{key} must be text, not {node.display}", "put the value in quotes")
    if "\0" in node.value:
        node.fail(f"{key} cannot contain a NUL character")
    return str(node.value)


def _read_command(node: SourceValue, key: str) -> list[str]:
    """Read an argument list. A shell command line is an error, with the equivalent list as the hint."""
    line = node.value
    if isinstance(line, str) and " " in line.strip() and not (len(line) < 250 and Path(line).exists()):
        words = ["sh", "-c", line] if re.search(r"""[|&;<>$*"'\\]""", line) else shlex.split(line)
        is_override = node.where.lstrip("+").startswith(f"{key}=")
        written = shell.quote(f"{key}={words}") if is_override else f"{key}: {words}"
        node.fail(f"{key} is a list of arguments, run without a shell", f"write {written}")
    arguments = [_read_text(item, f"each argument of {key}") for item in node.items()]
    if not arguments or not arguments[0]:
        node.fail(f"{key} names no program")
    return arguments


def _read_replicas(node: SourceValue, key: str) -> int | dict[str, int]:
    if not isinstance(node.value, dict):
        return int(COUNT.read(node, key))
    if set(node.value) != {"min", "max"}:
        node.fail(f"a range of {key} has the keys min and max", f"write {key}: {{min: 1, max: 2}}")
    bounds = {name: COUNT.read(node.value[name], f"{key}.{name}") for name in ("min", "max")}
    if bounds["min"] > bounds["max"]:
        node.fail(f"{key} has min {bounds['min']} above max {bounds['max']}")
    return bounds


def _read_file_path(node: SourceValue, key: str) -> str:
    text = _read_text(node, key)
    if text.strip().lower() in ("", "none", *_BOOLEANS, *_YAML_BOOLEANS):
        node.fail(f"{key} is the path of a file, not {node.display}", f"to turn it off, write {key}=null")
    return text


def _read_coverage(node: SourceValue, key: str) -> int | None:
    text = str(node.value).lower()
    if text in _COVERAGE_STRENGTHS:
        return _COVERAGE_STRENGTHS[text]
    if not re.fullmatch(r"[1-9]\d?", text, re.ASCII):
        node.fail(f"{key} must be full, pairwise or a strength such as 3, not {node.display}")
    return int(text)


def _read_shard(node: SourceValue, key: str) -> str:
    found = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", str(node.value), re.ASCII)
    if found is None:
        node.fail(f"{key} must be a part and the number of parts, such as 2/4, not {node.display}")
    number, count = int(found[1]), int(found[2])
    if not 1 <= number <= count:
        hint = "shards count from 1: add 1 to an index that counts from 0" if count and not number else None
        node.fail(f"there is no shard {number} of {count}", hint)
    return f"{number}/{count}"


def _read_as_typed(node: SourceValue, key: str) -> Any:
    """Read a number only if it prints back as it was typed, so `2.10` and `010` stay unchanged."""
    text = node.value
    value = _parse_number(text)
    if value is not None and (repr(value) == text or _SMALL_EXPONENT.fullmatch(text)):
        return value
    return _BOOLEANS.get(text.lower(), str(text))


def _read_argument(node: SourceValue, key: str) -> Any:
    """Read an engine argument, refusing ambiguous ones: the text "no" is truthy, and 2.10 is not 2.1."""
    text = str(node.value)
    if key.endswith("revision"):
        return text
    value = _parse_number(text)
    if text.lower() in _YAML_BOOLEANS:
        boolean = str(_YAML_BOOLEANS[text.lower()]).lower()
        node.fail(f"{text} under {key} could be a boolean or text", f"write {boolean}, or '{text}' in quotes")
    if _AMBIGUOUS_NUMBER.fullmatch(text) and not _PADDED_FRACTION.fullmatch(text):
        hint = f"write {'a plain number' if value is None else value}, or '{text}' in quotes"
        node.fail(f"{text} under {key} could be a number or text", hint)
    return _BOOLEANS.get(text.lower(), text) if value is None else value


def _json(read_unquoted: Callable[[SourceValue, str], Any]) -> ValueType:
    """Make a type for any JSON value, given how to read its unquoted scalars."""

    def read(node: SourceValue, key: str) -> Any:
        if isinstance(node.value, dict):
            return {name: read(item, f"{key}.{name}") for name, item in node.value.items()}
        if isinstance(node.value, list):
            return [read(item, key) for item in node.value]
        return read_unquoted(node, key) if isinstance(node.value, Unquoted) else node.value

    return ValueType(read, {})


def check_fields(entries: Mapping[str, SourceValue], known: Sequence[str], what: str) -> None:
    for name, node in entries.items():
        if name not in known:
            node.fail(f"{what} has no field {name!r}", spelling_hint(name, known))


TEXT = ValueType(_read_text, {"type": ["string", "number", "boolean"]}, is_text=True)
COUNT = integer(1)
BOOLEAN = _scalar(
    "true or false", lambda text: (_BOOLEANS | _YAML_BOOLEANS).get(text.lower()), {"type": "boolean"}
)
DURATION = _scalar(
    "seconds, or a duration such as 90s or 10m", _parse_seconds, {"type": ["string", "number"]}
)
SIZE = size()
COMMAND = ValueType(_read_command, list_of(TEXT).schema)
FUNCTION = replace(_scalar("module:name", _parse_function_name, {"type": "string"}), is_text=True)
REPLICAS = ValueType(
    _read_replicas,
    {"type": ["integer", "object"], "minimum": 1, "properties": {"min": COUNT.schema, "max": COUNT.schema}},
)
FILE = ValueType(_read_file_path, {"type": "string"}, is_text=True)
COVERAGE = ValueType(_read_coverage, {"anyOf": [{"enum": list(_COVERAGE_STRENGTHS)}, COUNT.schema]})
SHARD = ValueType(_read_shard, {"type": "string", "pattern": r"^\d+ */ *\d+$"}, is_text=True)
AS_TYPED = _json(_read_as_typed)
ARGUMENT = _json(_read_argument)
