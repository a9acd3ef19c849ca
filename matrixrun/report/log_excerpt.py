"""Reads excerpts of a log for the reports: its head, the lines around the cause, and its tail."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from matrixrun.report.text import clean_text

_BLOCK = 2**16


def read_excerpt(folder: Path, log: str, line: int | None, limit: int) -> str:
    """Return about `limit` bytes of the log, cleaned. Empty if it is missing or outside the run's folder."""
    try:
        with resolve_in_folder(folder, log).open("rb") as file:
            return _head_cause_and_tail(file, line, limit)
    except OSError:
        return ""


def lines_around(folder: Path, log: str, line: int | None, limit: int) -> tuple[int, list[str]]:
    """Read `limit` bytes around `line`, or at the end. Return the first line's number and the lines."""
    try:
        with resolve_in_folder(folder, log).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # Read more before the cause than after it, since its traceback comes first.
            end = min(max(_line_offset(file, line) + limit // 4, limit), size) if line else size
            start = max(end - limit, 0)
            file.seek(0)
            skipped = (file.read(min(_BLOCK, start - offset)) for offset in range(0, start, _BLOCK))
            first = 1 + sum(block.count(b"\n") for block in skipped)
            lines = file.read(end - start).removesuffix(b"\n").split(b"\n") if size else []
    except OSError:
        return 1, []
    if start and len(lines) > 1:
        first, lines = first + 1, lines[1:]
    return first, [clean_text(text.rstrip(b"\r")) for text in lines]


def resolve_in_folder(folder: Path, name: str) -> Path:
    """Resolve a file in a run's folder, or raise OSError. An untrusted run must not expose other files."""
    with contextlib.suppress(ValueError):
        path = Path(os.path.realpath(folder / name))
        if path.is_relative_to(folder.resolve()) and path.is_file():
            return path
    raise FileNotFoundError(name)


def _head_cause_and_tail(file: BinaryIO, line: int | None, limit: int) -> str:
    size = os.fstat(file.fileno()).st_size
    if size <= limit:
        return clean_text(file.read(limit))
    spans = [(0, limit // 4), (size - limit * 3 // 4, size)]
    if line and (cause_offset := _line_offset(file, line)) < size - limit // 2:
        # Read more before the cause than after it, since its traceback comes first.
        spans[1:] = [(cause_offset - limit // 3, cause_offset + limit // 6), (size - limit // 4, size)]
    parts, position = [], 0
    for start, end in spans:
        start = max(start, position)
        file.seek(start)
        data = file.read(max(end - start, 0))
        if start > position:
            partial_line = data.find(b"\n", 0, min(200, len(data) // 4)) + 1
            data = data[partial_line:]
            parts.append(f"\n[... {start + partial_line - position:,} bytes left out ...]\n".encode())
        parts.append(data)
        position = max(position, end)
    return clean_text(b"".join(parts))


def _line_offset(file: BinaryIO, line: int) -> int:
    file.seek(0)
    offset, lines_to_skip = 0, line - 1
    while block := file.read(_BLOCK):
        if (newlines := block.count(b"\n")) >= lines_to_skip:
            return offset + len(block) - len(block.split(b"\n", lines_to_skip)[-1])
        offset, lines_to_skip = offset + len(block), lines_to_skip - newlines
    return offset
