"""Writes an attempt's log: masks its secrets, analyses it as it arrives, and limits its size."""

import dataclasses
import os
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from matrixrun.core.cause import Cause
from matrixrun.core.masking import Masker
from matrixrun.core.secrets import is_plain_word
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns

_TRUNCATION_NOTICE = b"\n[matrixrun: output was left out here, to keep this log under reports.log_cap]\n"


class _Chunk(NamedTuple):
    """A part of the output."""

    line: int  # The number of the line that its first byte is in.
    data: bytes

    def contains_line(self, line: int) -> bool:
        return self.line <= line <= self.line + self.data.count(b"\n")


class Log:
    """A log file. Above `cap` bytes, it keeps only the head, an excerpt around the cause, and the tail."""

    def __init__(self, path: str, cap: int, secrets: Mapping[str, str], patterns: ErrorPatterns) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._cap, self._head_size, self._excerpt_size = cap, cap // 4, min(cap // 8, 1 << 18)
        self._tail_size = cap - self._head_size - self._excerpt_size - 2 * len(_TRUNCATION_NOTICE)
        self._masker = Masker(secrets).stream()
        self._size, self._line, self._head_lines = 0, 1, 1
        self._tail: deque[_Chunk] = deque()
        self._tail_bytes = 0
        self._dropped = _Chunk(1, b"")  # The output just before the tail.
        self._excerpt: _Chunk | None = None
        self._excerpt_line = 0
        self.analyser = LogAnalyser(patterns)
        # A password such as "memory" is also a word of the patterns that decide a cause's kind.
        has_word = any(is_plain_word(secret.lower()) for secret in secrets.values())
        self._unmasked_analyser = LogAnalyser(patterns) if has_word else None
        self.write_error: str | None = None

    def write(self, chunk: bytes) -> None:
        if self._unmasked_analyser:
            self._unmasked_analyser.feed(chunk)
        self._append(self._masker.feed(chunk))

    def cause(self) -> Cause | None:
        """Return the cause so far. Its text is from the masked output, and its kind from the real one."""
        cause = self.analyser.cause() if self._size else None
        real = self._unmasked_analyser.cause() if self._unmasked_analyser else None
        return dataclasses.replace(cause, kind=real.kind) if cause and real else cause

    def close(self, cause: Cause | None) -> Cause | None:
        """Finish the file, and return the cause with its line number adjusted for any truncation."""
        self._append(self._masker.flush())
        if self._size > self._cap:
            line = self._truncate(cause.line if cause else None)
            cause = dataclasses.replace(cause, line=line) if cause else None
        os.close(self._file)
        return cause

    def _append(self, chunk: bytes) -> None:
        if not chunk:
            return
        self.analyser.feed(chunk)
        if self._size < self._cap:
            self._write_to_file(chunk[: self._cap - self._size])
        if (head_room := self._head_size - self._size) > 0:
            self._head_lines = self._line = self._line + chunk.count(b"\n", 0, head_room)
        self._size += len(chunk)
        rest, step = chunk[max(head_room, 0) :], max(self._excerpt_size // 4, 64)
        cause = self.analyser.cause() if self._tail_bytes + len(rest) > self._tail_size else None
        for offset in range(0, len(rest), step):
            self._add_to_tail(rest[offset : offset + step], cause.line if cause else None)

    def _add_to_tail(self, data: bytes, line: int | None) -> None:
        """Add to the tail and drop its oldest chunks. Those around the cause's `line` become the excerpt."""
        self._tail.append(_Chunk(self._line, data))
        self._line += data.count(b"\n")
        self._tail_bytes += len(data)
        while self._tail_bytes > self._tail_size and len(self._tail) > 1:
            chunk = self._tail.popleft()
            self._tail_bytes -= len(chunk.data)
            # The chunk before has the traceback, and the one after may have the rest of the message.
            if line and line != self._excerpt_line and chunk.line <= line <= self._tail[0].line:
                before = self._dropped if self._dropped.data else _Chunk(chunk.line, b"")
                self._excerpt = _Chunk(before.line, before.data + chunk.data + self._tail[0].data)
                self._excerpt_line = line
            self._dropped = _join_and_trim(self._dropped, chunk, self._excerpt_size // 2)

    def _truncate(self, line: int | None) -> int | None:
        """Rewrite all that follows the head. Return the new number of the output's `line`."""
        tail = _Chunk(self._tail[0].line, b"".join(chunk.data for chunk in self._tail))
        os.ftruncate(self._file, self._head_size)
        os.lseek(self._file, 0, os.SEEK_END)
        written = self._head_lines
        new_line = line if line and line <= written else None
        for chunk in filter(None, (self._excerpt, tail)):
            self._write_to_file(_TRUNCATION_NOTICE + chunk.data)
            written += _TRUNCATION_NOTICE.count(b"\n")
            if line and new_line is None and chunk.contains_line(line):
                new_line = written + line - chunk.line
            written += chunk.data.count(b"\n")
        return new_line

    def _write_to_file(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self.write_error = error.strerror


def _join_and_trim(before: _Chunk, chunk: _Chunk, max_size: int) -> _Chunk:
    """Join two consecutive chunks, and keep the last `max_size` bytes."""
    if not before.data:
        return chunk
    data = before.data + chunk.data
    excess = max(len(data) - max_size, 0)
    return _Chunk(before.line + data.count(b"\n", 0, excess), data[excess:])
