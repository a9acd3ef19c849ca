"""The parts of a log that are worth a report's room: its head, the lines around the cause, and its tail."""

import os
from pathlib import Path
from typing import BinaryIO

from matrixrun.report.text import clean


def excerpt(folder: Path, log: str, line: int | None, limit: int) -> str:
    """About `limit` bytes of the log, cleaned. Empty if it is gone, or is not a file of the run's folder."""
    try:
        path = Path(os.path.realpath(folder / log))
        # A run's folder may come from elsewhere, and must not pull this machine's files into a report.
        if not (path.is_relative_to(folder.resolve()) and path.is_file()):
            return ""
        with path.open("rb") as file:
            return _read(file, line, limit)
    except (OSError, ValueError):
        return ""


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
