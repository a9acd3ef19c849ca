"""Cuts a stream of bytes into lines, and passes over those that cannot change the cause.

Parsing a line costs microseconds, too much for a gigabyte. So the scanner dozes in two cases, in which
only C loops touch the bytes: while no line holds a word of alarm, and while every line repeats an earlier
one. Both are defined by lines, never by chunks, so the result is the same however the log is cut.
"""

import re
from collections.abc import Generator, Iterator
from enum import Enum, auto
from itertools import compress, count, repeat
from operator import not_
from typing import NamedTuple

MAX_LINE = 32 * 1024
_BLOCK = 64 * 1024
_CALM_AFTER = 60
_REPEATING_AFTER = 300
_MAX_SEEN = 100_000

# Every line that starts an error in `parser`, `pytest_report` or `natives` must hold one of these.
_ALARMS = (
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
    b"Watchdog",
    b"panicked at",
    b"Segmentation fault",
    b"core dumped",
    b"Segfault",
    b"Aborted",
    b"command not found",
    b"No module named",
    b"can't open file",
    b"hutdown",
    b"- Captured ",
)
_ALARM = re.compile(b"|".join(map(re.escape, _ALARMS)))
_VARYING = b"0123456789abcdef"  # times, pids, addresses and request ids


class RawLine(NamedTuple):
    number: int
    data: bytes


class Gap(NamedTuple):
    """Lines were passed over. `context` is the last of them, and `calm` counts those that were no repeats."""

    calm: int
    context: list[bytes]
    lost: bool  # whether there were more than the context


class _State(Enum):
    AWAKE = auto()
    CALM = auto()
    REPEATING = auto()


_CONTEXT = {_State.CALM: 12, _State.REPEATING: 150}


class Scanner:
    """A carriage return ends a line too, as progress bars use it, but only a newline is counted."""

    def __init__(self) -> None:
        self._number = 1
        self._partial = b""
        self._after_return = False
        self._state = _State.AWAKE
        self._since_alarm = 0
        self._since_new = 0
        self._seen: set[int] = set()
        self._passed = 0
        self._context: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[RawLine | Gap]:
        for start in range(0, len(chunk), _BLOCK):
            lines = self._split(chunk[start : start + _BLOCK])
            while lines:
                if self._state is _State.AWAKE:
                    lines = lines[(yield from self._read(lines)) :]
                elif lines := self._doze(lines):
                    yield self._gap()
                    self._state, self._since_alarm, self._since_new = _State.AWAKE, 0, 0
                    self._passed, self._context = 0, []

    def unfinished(self) -> list[RawLine | Gap]:
        """What a newline would bring now. Changes nothing."""
        if not self._partial:
            return []
        line = RawLine(self._number, self._partial)
        if self._state is _State.AWAKE:
            return [line]
        return [self._gap(), line] if self._first_of_interest([self._partial + b"\n"]) == 0 else []

    def _gap(self) -> Gap:
        calm = self._passed if self._state is _State.CALM else 0
        return Gap(calm, self._context, self._passed > len(self._context))

    def _split(self, block: bytes) -> list[bytes]:
        if self._after_return and block.startswith(b"\n"):
            self._number += 1
            block = block[1:]
        self._after_return = block.endswith(b"\r")
        lines = (self._partial + block).splitlines(keepends=True)
        self._partial = b""
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            self._partial = lines.pop()[:MAX_LINE]
        if max(map(len, lines), default=0) > MAX_LINE:
            lines = [line.rstrip(b"\r\n")[:MAX_LINE] + line[-1:] for line in lines]
        return lines

    def _read(self, lines: list[bytes]) -> Generator[RawLine, None, int]:
        """Hand on lines until it is time to doze. Returns how many."""
        for index, (line, shape) in enumerate(zip(lines, _shapes(lines), strict=True), 1):
            yield RawLine(self._number, line)
            self._number += line.endswith(b"\n")
            self._since_alarm = 0 if _ALARM.search(line) else self._since_alarm + 1
            if shape in self._seen:
                self._since_new += 1
            else:
                self._since_new = 0
                if len(self._seen) >= _MAX_SEEN:
                    self._seen.clear()
                self._seen.add(shape)
            if self._since_alarm >= _CALM_AFTER:
                self._state = _State.CALM
                return index
            if self._since_new >= _REPEATING_AFTER:
                self._state = _State.REPEATING
                return index
        return len(lines)

    def _doze(self, lines: list[bytes]) -> list[bytes]:
        """Pass over lines. Returns the rest, from the one that ends the doze."""
        index = self._first_of_interest(lines)
        passed = lines[:index]
        self._number += b"".join(passed).count(b"\n")
        self._passed += index
        keep = _CONTEXT[self._state]
        self._context = (self._context + passed[-keep:])[-keep:]
        return lines[index:]

    def _first_of_interest(self, lines: list[bytes]) -> int:
        if self._state is _State.REPEATING:
            new = map(not_, map(self._seen.__contains__, _shapes(lines)))
            return next(compress(count(), new), len(lines))
        data = b"".join(lines)
        first = len(data)
        for word in _ALARMS:
            if (found := data.find(word, 0, first)) >= 0:
                first = found
        return len(lines) if first == len(data) else len(data[: first + 1].splitlines()) - 1


def _shapes(lines: list[bytes]) -> Iterator[int]:
    """For each line, a number that it shares with its repeats."""
    return map(hash, map(bytes.translate, lines, repeat(None), repeat(_VARYING + b"\r\n")))
