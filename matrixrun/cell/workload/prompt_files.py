"""Reads rows from JSON, CSV and text files, as editors and spreadsheets save them."""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.core.close_match import closest
from matrixrun.core.files import open_regular_file

ROW_KEYS = ("prompt", "messages", "images", "tokens", "adapter", "expected")

Entries = Iterator[tuple[str, Any]]  # Each row's place, for error messages, and the row as it was written.

_MAX_BYTES = 2**28
_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
# Spreadsheets save with semicolons wherever the comma is the decimal mark.
_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"
_MAX_LINES_ABOVE_HEADER = 20
# A file that was copied from a chat or a Markdown page may still be inside its code fence.
_CODE_FENCE = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)


def read_entries(key: str, path: Path, cwd: Path) -> Entries:
    """Read a file's rows. A relative path is found from `cwd`, and appears in messages as it was written."""
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise WorkloadError(key, f"{path} is a workbook: save its sheet as CSV UTF-8")
    if suffix not in _SUFFIXES:
        problem = f"{str(path)!r} is no {', '.join(_SUFFIXES)} file; to give prompts here, write a list"
        raise WorkloadError(key, problem)
    text = _read_text(key, path, cwd)
    # A spreadsheet's "Unicode text" is a table with tabs.
    if suffix == ".txt" and "prompt" not in _column_names(text.lstrip().partition("\n")[0], "\t"):
        return ((f"{path}:{number}", line) for number, line in _numbered_lines(text))
    if fenced := _CODE_FENCE.fullmatch(text):
        # Blank lines replace the opening fence, so that line numbers stay correct.
        text = "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]
    return _read_json(key, path, text) if suffix.startswith(".json") else _read_table(key, path, text)


def _read_text(key: str, path: Path, cwd: Path) -> str:
    try:
        with open_regular_file(cwd / path) as file:
            if (size := os.fstat(file.fileno()).st_size) > _MAX_BYTES:
                raise WorkloadError(key, f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB")
            raw = file.read(size)
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise WorkloadError(key, f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        # The same bytes are different letters in each code page, so a guess could alter a prompt.
        line = len(error.object[: error.end].splitlines())
        problem = f"{path}:{line} is not {error.encoding.upper()}: save it as UTF-8"
        raise WorkloadError(key, f"{problem}, which a spreadsheet calls CSV UTF-8") from None
    # Concatenated files have a byte order mark at the start of each part.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", text))


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    # splitlines() would also split at characters that a prompt may contain, such as U+2028.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _read_json(key: str, path: Path, text: str) -> Entries:
    """Read one JSON array, or JSON Lines."""
    if text.lstrip().startswith("["):
        records = (
            (f"{path}, row {number}", item) for number, item in enumerate(_parse_json(key, path, 1, text), 1)
        )
    else:
        records = (
            (f"{path}:{number}", _parse_json(key, path, number, line))
            for number, line in _numbered_lines(text)
        )
    for place, record in records:
        if isinstance(record, dict):
            _reject_misspelt_keys(key, place, list(record))
        yield place, _keep_row_keys(record) if isinstance(record, dict) else record


def _parse_json(key: str, path: Path, line: int, text: str) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _reject_duplicates(key, f"{path}:{line}", [name for name, _ in pairs])
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        place = f"{path}:{line + error.lineno - 1}"
        raise WorkloadError(key, f"{place} is not JSON at column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise WorkloadError(key, f"{path}:{line} is nested too deeply") from None


def _read_table(key: str, path: Path, text: str) -> Entries:
    if not text.strip():
        return
    header_line, header, delimiter = _find_header(key, path, text)
    names = _column_names(header, delimiter)
    _reject_duplicates(key, f"{path}:{header_line}", [name for name in names if name in ROW_KEYS])
    _reject_misspelt_keys(key, f"{path}:{header_line}", names)
    column_count = max(index for index, name in enumerate(names, 1) if name)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        (f"{line}\n" for line in text.split("\n")[header_line:]),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    line = header_line + 1
    try:
        for values in reader:
            place, line = f"{path}:{line}", header_line + reader.line_num + 1
            if any(value.strip() for value in values[column_count:]):
                raise WorkloadError(key, f"{place} has more columns than the header: quote its text")
            row = {name: value for name, value in zip(names, values, strict=False) if value.strip()}
            # Blank rows are skipped, and so is the repeated header of a concatenated file.
            if any(value.strip().lower() != name for name, value in row.items()):
                stripped = {name: value if name == "prompt" else value.strip() for name, value in row.items()}
                yield place, _keep_row_keys(stripped)
    except csv.Error as error:
        raise WorkloadError(key, f"{path}:{line} is not CSV, so check its quotes: {error}") from None


def _find_header(key: str, path: Path, text: str) -> tuple[int, str, str]:
    """Return the header's line number, text and delimiter. A title or notes may come before it."""
    for number, line in islice(_numbered_lines(text), _MAX_LINES_ABOVE_HEADER):
        # A file of one column has no delimiter, and its prompts may contain any of them unquoted.
        for delimiter in (_NO_DELIMITER, *_DELIMITERS):
            if "prompt" in _column_names(line, delimiter):
                return number, line, delimiter
    number, line = next(_numbered_lines(text))
    raise WorkloadError(
        key, f"{path}:{number} must be a header with a column named prompt, not {line[:80]!r}"
    )


def _column_names(line: str, delimiter: str) -> list[str]:
    try:
        return [
            name.strip().lower()
            for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return []


def _keep_row_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name in ROW_KEYS}


def _reject_duplicates(key: str, place: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise WorkloadError(key, f"{place} has {max(names, key=names.count)!r} twice")


def _reject_misspelt_keys(key: str, place: str, names: Sequence[str]) -> None:
    """Reject a name that resembles a row key. Other names are ignored, but a typo would disable a check."""
    absent = [known for known in ROW_KEYS if known not in names]
    for name in (name for name in names if name not in ROW_KEYS):
        # Datasets often have columns such as `token_count`, so `tokens` is not matched by its prefix.
        same_prefix = [known for known in absent if known != "tokens" and name.lower().startswith(known[:5])]
        if near := closest(name.lower(), absent, min_similarity=0.8) or next(iter(same_prefix), None):
            raise WorkloadError(
                key, f"{place} has the unknown key {name!r}, which is too similar to {near!r} to ignore"
            )
