"""Splits a byte stream into lines, and skips the lines that cannot change the cause.

Parsing a line takes microseconds, which is too slow for a gigabyte. So the scanner skips lines, using only
loops that run in C, while no line has an error word and while every line repeats an earlier one. Both states
depend on lines and not on chunks, so the result is the same however the log is split.
"""

import re
from collections.abc import Generator, Iterable, Iterator
from enum import Enum, auto
from itertools import compress, count, repeat
from operator import not_
from typing import NamedTuple

MAX_LINE = 32 * 1024
_BLOCK_SIZE = 64 * 1024
_SKIP_AFTER = 60  # lines with no error word
_SKIP_REPEATS_AFTER = 300  # repeated lines in a row
_MAX_SEEN = 100_000

# Every line that matters to the parser contains one of these, or the text of an entry of `messages`.
_ERROR_WORDS = (
    b"rror",
    b"xception",
    b'File "',
    b"Traceback",
    b"ailed",
    b"illed",
    b"died",
    b"SIG",
    b"ERROR",
    b"FAIL",
    b"E   ",
    b"terminate",
    b"Segmentation fault",
    b"core dumped",
    b"Segfault",
    b"Aborted",
    b"FATAL",
    b"hutdown",
    b"hutting down",
    b"^C",
    b"- Captured ",
)
_HEX_DIGITS = b"0123456789abcdef"  # ignored in comparisons: times, pids, addresses and request ids


class ErrorWords:
    """The words that mark an error. Compiling them takes milliseconds, so scanners share one of these."""

    def __init__(self, texts: Iterable[str]) -> None:
        """`texts` are further words. Each costs a pass over the skipped lines."""
        further = {text.encode() for text in texts}
        self.words = (*_ERROR_WORDS, *(t for t in further if not any(w in t for w in _ERROR_WORDS)))
        self.pattern = re.compile(b"|".join(map(re.escape, self.words)))


class RawLine(NamedTuple):
    number: int
    data: bytes


class SkippedLines(NamedTuple):
    """Stands in for a run of skipped lines."""

    progress: int  # how many were ordinary output and not repeats
    context: list[bytes]  # the last few of them
    truncated: bool  # more were skipped than `context` holds


class _State(Enum):
    PARSING = auto()
    SKIPPING = auto()
    SKIPPING_REPEATS = auto()


_CONTEXT_LINES = {_State.SKIPPING: 12, _State.SKIPPING_REPEATS: 150}


class LineScanner:
    """Splits on newlines and on progress bars' carriage returns. Line numbers count only newlines."""

    def __init__(self, error_words: ErrorWords) -> None:
        self._error_words, self._error_word = error_words.words, error_words.pattern
        self._line_number = 1
        self._partial = b""
        self._after_cr = False
        self._state = _State.PARSING
        self._since_error_word = 0
        self._since_new = 0
        self._seen: set[int] = set()
        self._skipped = 0
        self._context: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[RawLine | SkippedLines]:
        for start in range(0, len(chunk), _BLOCK_SIZE):
            lines = self._split(chunk[start : start + _BLOCK_SIZE])
            while lines:
                if self._state is _State.PARSING:
                    lines = lines[(yield from self._emit_lines(lines)) :]
                elif lines := self._skip_lines(lines):
                    yield self._skipped_lines()
                    self._state, self._since_error_word, self._since_new = _State.PARSING, 0, 0
                    self._skipped, self._context = 0, []

    def pending(self) -> list[RawLine | SkippedLines]:
        """Return what `feed` would yield for a newline now, without changing the state."""
        if not self._partial:
            return []
        line = RawLine(self._line_number, self._partial)
        if self._state is _State.PARSING:
            return [line]
        return [self._skipped_lines(), line] if self._first_to_parse([self._partial + b"\n"]) == 0 else []

    def _skipped_lines(self) -> SkippedLines:
        progress = self._skipped if self._state is _State.SKIPPING else 0
        return SkippedLines(progress, self._context, self._skipped > len(self._context))

    def _split(self, block: bytes) -> list[bytes]:
        if self._after_cr and block.startswith(b"\n"):
            self._line_number += 1
            block = block[1:]
        self._after_cr = block.endswith(b"\r")
        lines = (self._partial + block).splitlines(keepends=True)
        self._partial = b""
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            self._partial = lines.pop()[:MAX_LINE]
        if max(map(len, lines), default=0) > MAX_LINE:
            lines = [line.rstrip(b"\r\n")[:MAX_LINE] + line[-1:] for line in lines]
        return lines

    def _emit_lines(self, lines: list[bytes]) -> Generator[RawLine, None, int]:
        """Yield lines until the scanner starts skipping. Return how many were yielded."""
        for index, (line, fingerprint) in enumerate(zip(lines, _fingerprints(lines), strict=True), 1):
            yield RawLine(self._line_number, line)
            self._line_number += line.endswith(b"\n")
            self._since_error_word = 0 if self._error_word.search(line) else self._since_error_word + 1
            if fingerprint in self._seen:
                self._since_new += 1
            else:
                self._since_new = 0
                if len(self._seen) >= _MAX_SEEN:
                    self._seen.clear()
                self._seen.add(fingerprint)
            if self._since_error_word >= _SKIP_AFTER:
                self._state = _State.SKIPPING
                return index
            if self._since_new >= _SKIP_REPEATS_AFTER:
                self._state = _State.SKIPPING_REPEATS
                return index
        return len(lines)

    def _skip_lines(self, lines: list[bytes]) -> list[bytes]:
        """Skip up to the first line that must be parsed. Return the lines from there on."""
        index = self._first_to_parse(lines)
        skipped = lines[:index]
        self._line_number += b"".join(skipped).count(b"\n")
        self._skipped += index
        keep = _CONTEXT_LINES[self._state]
        self._context = (self._context + skipped[-keep:])[-keep:]
        return lines[index:]

    def _first_to_parse(self, lines: list[bytes]) -> int:
        if self._state is _State.SKIPPING_REPEATS:
            is_new = map(not_, map(self._seen.__contains__, _fingerprints(lines)))  # no loop in Python
            return next(compress(count(), is_new), len(lines))
        data = b"".join(lines)
        first = len(data)
        for word in self._error_words:
            if (found := data.find(word, 0, first)) >= 0:
                first = found
        return len(lines) if first == len(data) else len(data[: first + 1].splitlines()) - 1


def _fingerprints(lines: list[bytes]) -> Iterator[int]:
    """Hash each line without its hex digits, so that repeats get the same hash."""
    return map(hash, map(bytes.translate, lines, repeat(None), repeat(_HEX_DIGITS + b"\r\n")))
