"""The types of values: how what was written under a key becomes JSON."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matrixrun.config.node import Bare, Node
from matrixrun.core.errors import nearest
from matrixrun.core.quantity import parse_duration, parse_size

_NUMBER = re.compile(r"[-+]?(?:\d{1,40}(?:_\d{3})*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?", re.ASCII)
_SMALL = re.compile(r"-?\d(?:\.\d+)?[eE]-\d{1,2}", re.ASCII)
_PADDED_FRACTION = re.compile(r"-?(?:0\.\d+|\d+\.0+)", re.ASCII)
# What YAML 1.1 takes for a number, and people may not: 2.10, 010, 1:30, 0x1f, .inf
_DOUBTFUL = re.compile(r"[-+]?(?:\d+\.\d+0|0\d+|\d+(?::[0-5]?\d)+|0x[\da-f]+|\.inf|\.nan)", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_STRENGTHS = {"full": None, "pairwise": 2}


@dataclass(frozen=True)
class Type:
    """`read` takes a node and its key. `schema` is JSON Schema for what may be written."""

    read: Callable[[Node, str], Any]
    schema: Mapping[str, Any]
    is_text: bool = False


def _scalar(expects: str, parse: Callable[[str], Any], schema: Mapping[str, Any]) -> Type:
    def read(node: Node, key: str) -> Any:
        value = parse(node.value) if isinstance(node.value, str) else None
        if value is None:
            several = isinstance(node.value, list)
            hint = "several values make an axis: put the key under `matrix`, or sweep it with -m"
            node.fail(f"{key} must be {expects}, not {node.shown}", hint if several else None)
        return value

    return Type(read, schema)


def _number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    return float(text) if any(mark in text for mark in ".eE") else int(text)


def optional(inner: Type) -> Type:
    def read(node: Node, key: str) -> Any:
        return None if node.value is None else inner.read(node, key)

    return Type(read, {"anyOf": [inner.schema, {"type": "null"}]}, inner.is_text)


def integer(least: int) -> Type:
    def parse(text: str) -> int | None:
        value = _number(text)
        return int(value) if value is not None and value >= least and value == int(value) else None

    return _scalar(f"a whole number, at least {least}", parse, {"type": "integer", "minimum": least})


def number(expects: str, allowed: Callable[[float], bool]) -> Type:
    def parse(text: str) -> float | None:
        value = _number(text)
        return value if value is not None and allowed(value) else None

    return _scalar(expects, parse, {"type": "number", "minimum": 0})


def size(*words: str, least_plain: int = 2**20) -> Type:
    """A plain number counts bytes, so a small one is refused: nobody means 20 bytes by `20`."""

    def parse(text: str) -> int | str | None:
        if (plain := _number(text)) is not None:
            return int(plain) if plain >= least_plain or plain == 0 else None
        return text if text in words else parse_size(text)

    expects = " or ".join(("a size with its unit, such as 20GiB or 512MiB", *words))
    return _scalar(expects, parse, {"type": ["string", "number"]})


def _duration(text: str) -> float | None:
    value = _number(text)
    return parse_duration(text) if value is None else value if value >= 0 else None


def choice(*options: str) -> Type:
    def read(node: Node, key: str) -> str:
        if node.value not in options:
            problem = f"{key} must be one of {', '.join(options)}, not {node.shown}"
            typed = str(node.value).lower()
            hint = nearest("cuda" if typed == "gpu" else typed, options)
            node.fail(problem, hint if hint.endswith("?") else None)
        return str(node.value)

    return Type(read, {"enum": list(options)}, is_text=True)


def pattern(expects: str, regex: str) -> Type:
    found = _scalar(
        expects, lambda text: str(text) if re.fullmatch(regex, text) else None, {"type": "string"}
    )
    return replace(found, is_text=True)


def many(inner: Type) -> Type:
    def read(node: Node, key: str) -> list[Any]:
        return [inner.read(item, f"each item of {key}") for item in node.items()]

    return Type(read, {"anyOf": [{"type": ["array", "null"], "items": inner.schema}, inner.schema]})


def _text(node: Node, key: str) -> str:
    if not isinstance(node.value, str):
        node.fail(f"{key} must be text, not {node.shown}", "put the value in quotes")
    if "\0" in node.value:
        node.fail(f"{key} cannot hold a NUL character")
    return str(node.value)


def _command(node: Node, key: str) -> list[str]:
    line = node.value
    if isinstance(line, str) and " " in line.strip() and not (len(line) < 250 and Path(line).exists()):
        words = ["sh", "-c", line] if re.search(r"""[|&;<>$*"'\\]""", line) else shlex.split(line)
        node.fail(f"{key} is a list of arguments, run without a shell", f"write {key}: {words}")
    arguments = [_text(item, f"each argument of {key}") for item in node.items()]
    if not arguments or not arguments[0]:
        node.fail(f"{key} names no program")
    return arguments


def _replicas(node: Node, key: str) -> int | dict[str, int]:
    if not isinstance(node.value, dict):
        return int(COUNT.read(node, key))
    if set(node.value) != {"min", "max"}:
        node.fail(f"a range of {key} has the keys min and max", f"write {key}: {{min: 1, max: 2}}")
    bounds = {name: COUNT.read(node.value[name], f"{key}.{name}") for name in ("min", "max")}
    if bounds["min"] > bounds["max"]:
        node.fail(f"{key} has min {bounds['min']} above max {bounds['max']}")
    return bounds


def _file(node: Node, key: str) -> str:
    text = _text(node, key)
    if text.strip().lower() in ("", "none", *_BOOLEANS, *_SWITCHES):
        node.fail(f"{key} is the path of a file, not {node.shown}", f"to turn it off, write {key}=null")
    return text


def _coverage(node: Node, key: str) -> int | None:
    text = str(node.value).lower()
    if text in _STRENGTHS:
        return _STRENGTHS[text]
    if not re.fullmatch(r"[1-9]\d?", text, re.ASCII):
        node.fail(f"{key} must be full, pairwise or a strength such as 3, not {node.shown}")
    return int(text)


def _shard(node: Node, key: str) -> str:
    found = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", str(node.value), re.ASCII)
    if found is None:
        node.fail(f"{key} must be a part and the number of parts, such as 2/4, not {node.shown}")
    number, count = int(found[1]), int(found[2])
    if not 1 <= number <= count:
        hint = "shards count from 1: add 1 to an index that counts from 0" if count and not number else None
        node.fail(f"there is no shard {number} of {count}", hint)
    return f"{number}/{count}"


def _as_typed(node: Node, key: str) -> Any:
    """A number only if it reads back as it was typed, so `2.10` and `010` reach a command unchanged."""
    text = node.value
    value = _number(text)
    if value is not None and (repr(value) == text or _SMALL.fullmatch(text)):
        return value
    return _BOOLEANS.get(text.lower(), str(text))


def _argument(node: Node, key: str) -> Any:
    """An engine would take the text "no" for true, and the number 2.1 for another version than 2.10."""
    text = str(node.value)
    if key.endswith("revision"):
        return text
    value = _number(text)
    if text.lower() in _SWITCHES:
        meant = str(_SWITCHES[text.lower()]).lower()
        node.fail(f"{text} under {key} could be a switch or text", f"write {meant}, or '{text}' in quotes")
    if _DOUBTFUL.fullmatch(text) and not _PADDED_FRACTION.fullmatch(text):
        hint = f"write {'a plain number' if value is None else value}, or '{text}' in quotes"
        node.fail(f"{text} under {key} could be a number or text", hint)
    return _BOOLEANS.get(text.lower(), text) if value is None else value


def _json(bare: Callable[[Node, str], Any]) -> Type:
    def read(node: Node, key: str) -> Any:
        if isinstance(node.value, dict):
            return {name: read(each, f"{key}.{name}") for name, each in node.value.items()}
        if isinstance(node.value, list):
            return [read(each, key) for each in node.value]
        return bare(node, key) if isinstance(node.value, Bare) else node.value

    return Type(read, {})


def check_fields(entries: Mapping[str, Node], known: Sequence[str], what: str) -> None:
    for name, node in entries.items():
        if name not in known:
            node.fail(f"{what} has no field {name!r}", nearest(name, known))


TEXT = Type(_text, {"type": ["string", "number", "boolean"]}, is_text=True)
COUNT = integer(1)
SWITCH = _scalar("true or false", lambda text: (_BOOLEANS | _SWITCHES).get(text.lower()), {"type": "boolean"})
DURATION = _scalar("seconds, or a duration such as 90s or 10m", _duration, {"type": ["string", "number"]})
SIZE = size()
COMMAND = Type(_command, many(TEXT).schema)
REPLICAS = Type(
    _replicas,
    {"type": ["integer", "object"], "minimum": 1, "properties": {"min": COUNT.schema, "max": COUNT.schema}},
)
FILE = Type(_file, {"type": "string"}, is_text=True)
COVERAGE = Type(_coverage, {"anyOf": [{"enum": list(_STRENGTHS)}, COUNT.schema]})
SHARD = Type(_shard, {"type": "string", "pattern": r"^\d+ */ *\d+$"}, is_text=True)
AS_TYPED = _json(_as_typed)
ARGUMENT = _json(_argument)
