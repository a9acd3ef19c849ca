"""Reads rows from a file, as editors and spreadsheets save them. A prompt is kept to the character."""

import csv
import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError

ROW_KEYS = ("prompt", "messages", "images", "tokens", "adapter", "expected")

Entries = Iterator[tuple[str, Any]]

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
# Spreadsheets save with semicolons wherever the comma is the decimal mark.
_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"
_MAX_LINES_ABOVE_HEADER = 20
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)


def read_entries(key: str, path: Path, cwd: Path) -> Entries:
    """Each row as it was written, after its place as `file:line`."""
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise WorkloadError(key, f"{path} is a workbook: save its sheet as CSV UTF-8")
    if suffix not in _SUFFIXES:
        problem = f"{str(path)!r} is no {', '.join(_SUFFIXES)} file; to give prompts here, write a list"
        raise WorkloadError(key, problem)
    text = _text(key, path, cwd)
    # A spreadsheet's "Unicode text" is a table with tabs.
    if suffix == ".txt" and "prompt" not in _names(text.lstrip().partition("\n")[0], "\t"):
        return ((f"{path}:{number}", line) for number, line in _lines(text))
    if fenced := _FENCED.fullmatch(text):
        text = "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]
    return _records(key, path, text) if suffix.startswith(".json") else _table(key, path, text)


def _text(key: str, path: Path, cwd: Path) -> str:
    try:
        raw = (cwd / path).read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise WorkloadError(key, f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        # Such bytes are other letters in each code page, so none is guessed.
        line = len(error.object[: error.end].splitlines())
        problem = f"{path}:{line} is not {error.encoding.upper()}: save it as UTF-8"
        raise WorkloadError(key, f"{problem}, which a spreadsheet calls CSV UTF-8") from None
    # Files that were joined have a byte order mark where each began.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", text))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that a prompt may hold, such as U+2028.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _records(key: str, path: Path, text: str) -> Entries:
    if text.lstrip().startswith("["):
        records = ((f"{path}, row {n}", each) for n, each in enumerate(_json(key, path, 1, text), 1))
    else:
        records = ((f"{path}:{number}", _json(key, path, number, line)) for number, line in _lines(text))
    for place, record in records:
        if isinstance(record, dict):
            _require_no_near_miss(key, place, list(record))
        yield place, _known(record) if isinstance(record, dict) else record


def _json(key: str, path: Path, line: int, text: str) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_once(key, f"{path}:{line}", [name for name, _ in pairs])
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        place = f"{path}:{line + error.lineno - 1}"
        raise WorkloadError(key, f"{place} is not JSON at column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise WorkloadError(key, f"{path}:{line} is nested too deeply") from None


def _table(key: str, path: Path, text: str) -> Entries:
    if not text.strip():
        return
    top, header, delimiter = _header(key, path, text)
    names = _names(header, delimiter)
    _require_once(key, f"{path}:{top}", [name for name in names if name in ROW_KEYS])
    _require_no_near_miss(key, f"{path}:{top}", names)
    width = max(index for index, name in enumerate(names, 1) if name)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        (f"{line}\n" for line in text.split("\n")[top:]),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    line = top + 1
    try:
        for values in reader:
            place, line = f"{path}:{line}", top + reader.line_num + 1
            if any(value.strip() for value in values[width:]):
                raise WorkloadError(key, f"{place} has more columns than the header: quote its text")
            row = {name: value for name, value in zip(names, values, strict=False) if value.strip()}
            if any(value.strip().lower() != name for name, value in row.items()):
                yield place, _known({k: v if k == "prompt" else v.strip() for k, v in row.items()})
    except csv.Error as error:
        raise WorkloadError(key, f"{path}:{line} is not CSV, so look at its quotes: {error}") from None


def _header(key: str, path: Path, text: str) -> tuple[int, str, str]:
    """Its line's number, that line and its delimiter. A title or notes may stand above it."""
    for number, line in islice(_lines(text), _MAX_LINES_ABOVE_HEADER):
        # One column has no delimiter, and its text may hold any of them unquoted.
        for delimiter in (_NO_DELIMITER, *_DELIMITERS):
            if "prompt" in _names(line, delimiter):
                return number, line, delimiter
    number, line = next(_lines(text))
    raise WorkloadError(
        key, f"{path}:{number} must be a header with a column named prompt, not {line[:80]!r}"
    )


def _names(line: str, delimiter: str) -> list[str]:
    try:
        return [
            name.strip().lower()
            for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return []


def _known(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name in ROW_KEYS}


def _require_once(key: str, place: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise WorkloadError(key, f"{place} has {max(names, key=names.count)!r} twice")


def _require_no_near_miss(key: str, place: str, names: Sequence[str]) -> None:
    """Other columns are the file's own business, but a misspelt `expected` would turn a check off."""
    absent = [known for known in ROW_KEYS if known not in names]
    for name in (name for name in names if name not in ROW_KEYS):
        begun = [known for known in absent if known != "tokens" and name.lower().startswith(known[:5])]
        if near := difflib.get_close_matches(name.lower(), absent, cutoff=0.8) or begun:
            raise WorkloadError(
                key, f"{place} has the unknown key {name!r}, which is too like {near[0]!r} to ignore"
            )
