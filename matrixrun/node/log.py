"""An attempt's log: masked, analysed as it comes, and kept under a cap."""

import dataclasses
import os
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from matrixrun.core.cause import Cause
from matrixrun.core.masking import Masker
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns

_CUT = b"\n[matrixrun: output was left out here, to keep this log under reports.log_cap]\n"


class _Piece(NamedTuple):
    """Part of the output. `line` is the number of the line that its first byte is in."""

    line: int
    data: bytes

    def holds(self, line: int) -> bool:
        return self.line <= line <= self.line + self.data.count(b"\n")


class Log:
    """Whole up to the cap. Past it: the head, the lines around the cause, and the tail."""

    def __init__(self, path: str, cap: int, secrets: Mapping[str, str], patterns: ErrorPatterns) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._cap, self._head_size, self._excerpt_size = cap, cap // 4, min(cap // 8, 1 << 18)
        self._tail_size = cap - self._head_size - self._excerpt_size - 2 * len(_CUT)
        self._masker = Masker(secrets).stream()
        self._size, self._line, self._head_lines = 0, 1, 1
        self._tail: deque[_Piece] = deque()
        self._tail_bytes = 0
        self._dropped = _Piece(1, b"")
        self._excerpt: _Piece | None = None
        self._excerpt_for = 0
        self.analyser = LogAnalyser(patterns)
        self.write_error: str | None = None

    def write(self, chunk: bytes) -> None:
        self._take(self._masker.feed(chunk))

    def cause(self) -> Cause | None:
        return self.analyser.cause() if self._size else None

    def close(self, cause: Cause | None) -> Cause | None:
        """Returns the cause, with its line counted in the file as it is kept."""
        self._take(self._masker.flush())
        if self._size > self._cap:
            line = self._shorten(cause.line if cause else None)
            cause = dataclasses.replace(cause, line=line) if cause else None
        os.close(self._file)
        return cause

    def _take(self, chunk: bytes) -> None:
        if not chunk:
            return
        self.analyser.feed(chunk)
        if self._size < self._cap:
            self._put(chunk[: self._cap - self._size])
        if (room := self._head_size - self._size) > 0:
            self._head_lines = self._line = self._line + chunk.count(b"\n", 0, room)
        self._size += len(chunk)
        rest, step = chunk[max(room, 0) :], max(self._excerpt_size // 4, 64)
        cause = self.analyser.cause() if self._tail_bytes + len(rest) > self._tail_size else None
        for at in range(0, len(rest), step):
            self._keep(rest[at : at + step], cause.line if cause else None)

    def _keep(self, data: bytes, line: int | None) -> None:
        """`line` is the cause's, so far."""
        self._tail.append(_Piece(self._line, data))
        self._line += data.count(b"\n")
        self._tail_bytes += len(data)
        while self._tail_bytes > self._tail_size and len(self._tail) > 1:
            piece = self._tail.popleft()
            self._tail_bytes -= len(piece.data)
            # The piece before has the traceback, and the one after may have the rest of the message.
            if line and line != self._excerpt_for and piece.line <= line <= self._tail[0].line:
                before = self._dropped if self._dropped.data else _Piece(piece.line, b"")
                self._excerpt = _Piece(before.line, before.data + piece.data + self._tail[0].data)
                self._excerpt_for = line
            self._dropped = _with(self._dropped, piece, self._excerpt_size // 2)

    def _shorten(self, line: int | None) -> int | None:
        """Rewrite all that follows the head. Returns where `line` of the output is then."""
        tail = _Piece(self._tail[0].line, b"".join(piece.data for piece in self._tail))
        os.ftruncate(self._file, self._head_size)
        os.lseek(self._file, 0, os.SEEK_END)
        written = self._head_lines
        kept_at = line if line and line <= written else None
        for piece in filter(None, (self._excerpt, tail)):
            self._put(_CUT + piece.data)
            written += _CUT.count(b"\n")
            if line and kept_at is None and piece.holds(line):
                kept_at = written + line - piece.line
            written += piece.data.count(b"\n")
        return kept_at

    def _put(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self.write_error = error.strerror


def _with(before: _Piece, piece: _Piece, most: int) -> _Piece:
    """The last bytes of two pieces that follow each other."""
    if not before.data:
        return piece
    data = before.data + piece.data
    excess = max(len(data) - most, 0)
    return _Piece(before.line + data.count(b"\n", 0, excess), data[excess:])
