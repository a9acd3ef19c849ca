"""The parts of a log that are worth a report's room: its head, the lines around the cause, and its tail."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from matrixrun.report.text import clean


def excerpt(folder: Path, log: str, line: int | None, limit: int) -> str:
    """About `limit` bytes of the log, cleaned. Empty if it is gone, or is not a file of the run's folder."""
    try:
        with file_of(folder, log).open("rb") as file:
            return _read(file, line, limit)
    except OSError:
        return ""


def lines_around(folder: Path, log: str, line: int | None, limit: int) -> tuple[int, list[str]]:
    """The lines in `limit` bytes around this one, or else at the end, with the number of the first."""
    try:
        with file_of(folder, log).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A traceback comes before the line that names its error.
            end = min(max(_offset_of(file, line) + limit // 4, limit), size) if line else size
            start = max(end - limit, 0)
            file.seek(0)
            first = 1 + sum(file.read(min(2**16, start - at)).count(b"\n") for at in range(0, start, 2**16))
            lines = file.read(end - start).removesuffix(b"\n").split(b"\n") if size else []
    except OSError:
        return 1, []
    if start and len(lines) > 1:
        first, lines = first + 1, lines[1:]
    return first, [clean(each.rstrip(b"\r")) for each in lines]


def file_of(folder: Path, name: str) -> Path:
    """Raises OSError. A run's folder may come from elsewhere, and must not pull in this machine's files."""
    with contextlib.suppress(ValueError):
        path = Path(os.path.realpath(folder / name))
        if path.is_relative_to(folder.resolve()) and path.is_file():
            return path
    raise FileNotFoundError(name)


def _read(file: BinaryIO, line: int | None, limit: int) -> str:
    size = os.fstat(file.fileno()).st_size
    if size <= limit:
        return clean(file.read(limit))
    spans = [(0, limit // 4), (size - limit * 3 // 4, size)]
    if line and (at := _offset_of(file, line)) < size - limit // 2:
        # A traceback comes before the line that names its error.
        spans[1:] = [(at - limit // 3, at + limit // 6), (size - limit // 4, size)]
    parts, position = [], 0
    for start, end in spans:
        start = max(start, position)
        file.seek(start)
        data = file.read(max(end - start, 0))
        if start > position:
            broken = data.find(b"\n", 0, min(200, len(data) // 4)) + 1
            data = data[broken:]
            parts.append(f"\n[... {start + broken - position:,} bytes left out ...]\n".encode())
        parts.append(data)
        position = max(position, end)
    return clean(b"".join(parts))


def _offset_of(file: BinaryIO, line: int) -> int:
    file.seek(0)
    offset, before = 0, line - 1
    while block := file.read(2**16):
        if (newlines := block.count(b"\n")) >= before:
            return offset + len(block) - len(block.split(b"\n", before)[-1])
        offset, before = offset + len(block), before - newlines
    return offset
