"""Reads rows from a JSONL, CSV or text file, as editors and spreadsheets save them."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError


def entries_of(key: str, path: Path) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".csv", ".txt"):
        problem = f"{str(path)!r} is not a .jsonl, .csv or .txt file; to give prompts here, write a list"
        raise WorkloadError(key, problem)
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise WorkloadError(key, f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise WorkloadError(key, f"{path} is not UTF-8 at byte {error.start}") from None
    if suffix == ".csv":
        yield from _csv_entries(key, path, text)
        return
    # Not splitlines(), which also breaks at characters that a prompt may hold, such as U+2028.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            yield f"{path}:{number}", json.loads(line) if suffix == ".jsonl" else line.removesuffix("\n")
        except json.JSONDecodeError as error:
            raise WorkloadError(key, f"{path}:{number} is not JSON: {error.msg}") from None


def _csv_entries(key: str, path: Path, text: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Spreadsheets save with semicolons wherever the comma is the decimal mark.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    names: list[str] = []
    try:
        for values in reader:
            place = f"{path}:{reader.line_num}"
            if not any(values):
                continue
            if not names:
                names = [name.strip().lower() for name in values]
            elif any(values[len(names) :]):
                raise WorkloadError(key, f"{place} has more columns than the header: quote its text")
            else:
                yield place, {name: value for name, value in zip(names, values, strict=False) if value}
    except csv.Error as error:
        raise WorkloadError(key, f"{path}:{reader.line_num} is not CSV: {error}") from None
