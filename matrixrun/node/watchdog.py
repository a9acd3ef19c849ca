"""Decides when an attempt has to be ended. It reads no clock: it is told the time."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# What changes from one line to the next while nothing advances: clocks, waits, rates, spinners, colours.
_IDLE_PARTS = re.compile(
    rb"\x1b\[[0-9;?]*[A-Za-z]"
    rb"|\d{4}-\d\d-\d\d|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\b1\d{9}(?:\.\d+|\d{3})?\b"
    rb"|[\d.]+ ?(?:[mun]?s|secs?|seconds?|mins?|minutes?)\b(?:/\w+)?|[\d.]+ ?[A-Za-z]*/s\b"
    rb'|:\d+ - "GET '  # The port from which a server's health is polled.
    rb"|\xe2[\xa0-\xa3][\x80-\xbf]|[-\\|/ \t]"
)
_LINES_LOOKED_AT = 40
_LINES_REMEMBERED = 20_000
_LONGEST_LINE = 2048
# After its result, a cell only has to exit.
_MAX_TO_EXIT = 10.0


class Alarm(NamedTuple):
    """`limit` is total, silence, grace or exit."""

    limit: str
    text: str


class Watchdog:
    def __init__(self, timeout: Mapping[str, float | None], now: float) -> None:
        self._total, self._silence, self._grace = timeout["total"], timeout["silence"], timeout["grace"]
        self._began = self._progressed = now
        self._troubled: float | None = None
        self._result_at: float | None = None
        self._seen: dict[bytes, None] = {}
        self._unfinished = b""

    def on_output(self, chunk: bytes, now: float) -> None:
        text = (self._unfinished + chunk[-8 * _LONGEST_LINE :]).replace(b"\r", b"\n")
        lines = text.rsplit(b"\n", _LINES_LOOKED_AT)
        self._unfinished = lines[-1][-_LONGEST_LINE:]
        # A small write is a redraw or a dot. In a flood, the lines at both ends are cut at random.
        if len(chunk) > _LONGEST_LINE and len(lines) > 2:
            lines = lines[1:-1]
        for line in lines:
            essence = _IDLE_PARTS.sub(b"", line[-_LONGEST_LINE:])
            if essence and essence not in self._seen:
                self._seen[essence] = None
                if len(self._seen) > _LINES_REMEMBERED:
                    del self._seen[next(iter(self._seen))]
                self.on_progress(now)

    def on_progress(self, now: float) -> None:
        self._progressed = now
        # The other ranks have their say right after a fault. Work that goes on for longer has survived it.
        if self._troubled is not None and now - self._troubled > (self._grace or 0):
            self._troubled = None

    def on_error(self, now: float) -> None:
        """A rank died, or printed an error that should end it."""
        self._troubled = now

    def on_recovery(self) -> None:
        self._troubled = None

    def on_result(self, now: float) -> None:
        self._result_at = now

    @property
    def troubled(self) -> bool:
        return self._troubled is not None

    def alarm(self, now: float) -> Alarm | None:
        if self._result_at is not None:
            waited = now - self._result_at > _MAX_TO_EXIT
            return Alarm("exit", f"did not exit within {_MAX_TO_EXIT:g} s of its result") if waited else None
        if (
            self._troubled is not None
            and self._grace
            and now - max(self._troubled, self._progressed) > self._grace
        ):
            return Alarm("grace", f"the rest only waited for {self._grace:g} s (timeout.grace)")
        if self._total and now - self._began > self._total:
            return Alarm("total", f"still running after {self._total:g} s (timeout.total)")
        if self._silence and now - self._progressed > self._silence:
            return Alarm("silence", f"no progress for {self._silence:g} s (timeout.silence)")
        return None
