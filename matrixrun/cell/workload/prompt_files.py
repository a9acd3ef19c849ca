"""Reads records from JSON, CSV and text files, as editors and spreadsheets save them."""

import csv
import functools
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.chats import is_chat
from matrixrun.cell.workload.formats import CHAT_COLUMNS, QUESTION_COLUMNS, ROW_KEYS
from matrixrun.core.close_match import closest
from matrixrun.core.files import open_regular_file

Entries = Iterator[tuple[str, Any]]  # Each record's place, for error messages, and the record as written.

_MAX_BYTES = 2**28
_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
# Spreadsheets save with semicolons wherever the comma is the decimal mark.
_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"
_MAX_LINES_ABOVE_HEADER = 20
_OTHER_HEADER_COLUMNS = ("messages", "turns", *QUESTION_COLUMNS, *CHAT_COLUMNS)
_SPELLING_CHECKED = ("prompt", "messages", "images", "tokens", "adapter", "expected")
_ARRAY_ON_EACH_LINE = re.compile(r"\s*\[[^\n]*\]\s*\n\s*\[")
# A file that was copied from a chat or a Markdown page may still be inside its code fence.
_CODE_FENCE = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)


def read_entries(key: str, path: Path, cwd: Path, named_columns: Sequence[str]) -> Entries:
    """Read a file's records. `named_columns` are those that the workload names.

    A relative path is found from `cwd`, and appears in messages as it was written.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _SPREADSHEETS:
        raise WorkloadError(key, f"{path} is a workbook: save its sheet as CSV UTF-8")
    if suffix not in _SUFFIXES:
        problem = f"{str(path)!r} is no {', '.join(_SUFFIXES)} or .parquet file"
        hint = "to give prompts here, write a list, and for a data set on the hub, {dataset: NAME}"
        raise WorkloadError(key, f"{problem}; {hint}")
    text = _read_text(key, path, cwd)
    if suffix == ".txt":
        # A spreadsheet's "Unicode text" is a table with tabs.
        first_line = _column_names(text.lstrip().partition("\n")[0], "\t")
        if {"prompt", *map(str.lower, named_columns)}.isdisjoint(first_line):
            return ((f"{path}:{number}", line) for number, line in _numbered_lines(text))
    if fenced := _CODE_FENCE.fullmatch(text):
        # Blank lines replace the opening fence, so that line numbers stay correct.
        text = "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]
    if not suffix.startswith(".json"):
        return _read_table(key, path, text, [name.lower() for name in named_columns])
    return _checked(key, _read_json(key, path, text), named_columns)


def read_copy(key: str, name: str, copy: Path, named_columns: Sequence[str]) -> Entries:
    """Read the copy of a data set or a Parquet file. Messages give the `name` of the original."""
    try:
        with open_regular_file(copy) as file:
            records = ((f"{name}, row {number}", json.loads(line)) for number, line in enumerate(file, 1))
            yield from _checked(key, records, named_columns)
    except (OSError, json.JSONDecodeError, UnicodeError) as error:
        raise WorkloadError(key, f"cannot read {copy}, the copy of {name}, so delete it: {error}") from None


def _checked(key: str, records: Entries, named_columns: Sequence[str]) -> Entries:
    for place, record in records:
        if isinstance(record, dict) and not named_columns:
            _reject_misspelt_keys(key, place, tuple(record))
        yield place, record


def _read_text(key: str, path: Path, cwd: Path) -> str:
    too_large = WorkloadError(key, f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB")
    try:
        with open_regular_file(cwd / path) as file:
            if (size := os.fstat(file.fileno()).st_size) > _MAX_BYTES:
                raise too_large
            is_compressed = path.suffix.lower() == ".gz"
            raw = gzip.GzipFile(fileobj=file).read(_MAX_BYTES + 1) if is_compressed else file.read(size)
        if len(raw) > _MAX_BYTES:
            raise too_large
        text = raw.decode(json.detect_encoding(raw))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WorkloadError(key, f"{path} is not a whole gzip file: {error}") from None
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
    if not text.lstrip().startswith("[") or _ARRAY_ON_EACH_LINE.match(text):
        for number, line in _numbered_lines(text):
            yield f"{path}:{number}", _parse_json(key, path, number, line)
        return
    items = _parse_json(key, path, 1, text)
    # An array of messages is one conversation. Rows may have a column `role` too, but then have no content.
    is_one_chat = items and is_chat(items) and items[0].keys() & {"content", "value"}
    for number, item in enumerate([items] if is_one_chat else items, 1):
        yield f"{path}, row {number}", item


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


def _read_table(key: str, path: Path, text: str, named_columns: Sequence[str]) -> Entries:
    if not text.strip():
        return
    header_line, header, delimiter = _find_header(key, path, text, named_columns)
    names = _column_names(header, delimiter)
    used = {*ROW_KEYS, *_OTHER_HEADER_COLUMNS, "answer", *named_columns}
    _reject_duplicates(key, f"{path}:{header_line}", [name for name in names if name in used])
    if not named_columns:
        _reject_misspelt_keys(key, f"{path}:{header_line}", tuple(names))
    blank_row = dict.fromkeys(filter(None, names), "")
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
                yield place, blank_row | {name: value for name, value in stripped.items() if name}
    except csv.Error as error:
        raise WorkloadError(key, f"{path}:{line} is not CSV, so check its quotes: {error}") from None


def _find_header(key: str, path: Path, text: str, named_columns: Sequence[str]) -> tuple[int, str, str]:
    """Return the header's line number, text and delimiter. A title or notes may come before it."""
    lines = list(islice(_numbered_lines(text), _MAX_LINES_ABOVE_HEADER))
    for wanted in (named_columns, ("prompt",), _OTHER_HEADER_COLUMNS):
        # A file of one column has no delimiter, and its prompts may contain any of them unquoted.
        for (number, line), delimiter in product(lines, (_NO_DELIMITER, *_DELIMITERS)):
            if not set(wanted).isdisjoint(_column_names(line, delimiter)):
                return number, line, delimiter
    number, line = lines[0]
    column = named_columns[0] if named_columns else "prompt, or one that workload.columns names"
    raise WorkloadError(
        key, f"{path}:{number} must be a header with a column named {column}, not {line[:80]!r}"
    )


def _column_names(line: str, delimiter: str) -> list[str]:
    try:
        return [
            name.strip().lower()
            for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return []


def _reject_duplicates(key: str, place: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise WorkloadError(key, f"{place} has {max(names, key=names.count)!r} twice")


def _reject_misspelt_keys(key: str, place: str, names: tuple[str, ...]) -> None:
    """Reject a name that resembles a row key. Others are only noted, but a typo would disable a check."""
    if found := _find_misspelt(names):
        name, near = found
        problem = f"{place} has the unknown key {name!r}, which is too similar to {near!r} to ignore"
        raise WorkloadError(key, f"{problem}; workload.columns can say which columns to use")


@functools.lru_cache(maxsize=256)
def _find_misspelt(names: tuple[str, ...]) -> tuple[str, str] | None:
    absent = [known for known in _SPELLING_CHECKED if known not in names]
    for name in (name for name in names if name not in ROW_KEYS and not name.endswith("_id")):
        # Datasets often have columns such as `token_count`, so `tokens` is not matched by its prefix.
        same_prefix = [known for known in absent if known != "tokens" and name.lower().startswith(known[:5])]
        if near := closest(name.lower(), absent, min_similarity=0.8) or next(iter(same_prefix), None):
            return name, near
    return None
