"""Decides when an attempt has to be ended. The caller passes in the time, so tests need no clock."""

import re
from typing import Literal, NamedTuple

from matrixrun.core.config import TimeoutConfig
from matrixrun.node.part_messages import EndReason

# Text that changes from line to line without any progress: clocks, waits, rates, spinners, colours.
_VOLATILE_TEXT = re.compile(
    rb"\x1b\[[0-9;?]*[A-Za-z]"
    rb"|\d{4}-\d\d-\d\d|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\b1\d{9}(?:\.\d+|\d{3})?\b"
    rb"|[\d.]+ ?(?:[mun]?s|secs?|seconds?|mins?|minutes?)\b(?:/\w+)?|[\d.]+ ?[A-Za-z]*/s\b"
    rb'|:\d+ - "GET '  # The port from which a server's health is polled.
    rb"|\xe2[\xa0-\xa3][\x80-\xbf]|[-\\|/ \t]"
)
_MAX_LINES_PER_CHUNK = 40
_MAX_SEEN_LINES = 20_000
_MAX_LINE_LENGTH = 2048
# After its result, a cell only has to exit.
_EXIT_TIMEOUT = 10.0
# The part that fails first may only have seen another's fault, which that one is about to print.
_PEER_GRACE = 1.0


class Alarm(NamedTuple):
    """A time limit that the attempt has exceeded, or the end of its other parts."""

    limit: Literal["total", "silence", "grace", "exit", "failure", "done"]
    text: str


class Watchdog:
    """Tracks an attempt's progress and faults against its timeouts.

    With `has_peers`, it watches one of several parts. The silence of one alone then raises no alarm.
    """

    def __init__(self, timeout: TimeoutConfig, now: float, *, has_peers: bool = False) -> None:
        self._has_peers = has_peers
        self._end_reason: EndReason | None = None
        self._told_to_end_at = now
        self._total, self._silence, self._grace = timeout.total, timeout.silence, timeout.grace
        self._started_at = self._progress_at = self._compiling_at = now
        self._fault_at: float | None = None
        self._result_at: float | None = None
        self._seen_lines: dict[bytes, None] = {}  # An ordered set, oldest first.
        self._partial_line = b""

    def on_output(self, chunk: bytes, now: float) -> None:
        """Count a line as progress unless it repeats an earlier one, apart from its volatile text."""
        text = (self._partial_line + chunk[-8 * _MAX_LINE_LENGTH :]).replace(b"\r", b"\n")
        lines = text.rsplit(b"\n", _MAX_LINES_PER_CHUNK)
        self._partial_line = lines[-1][-_MAX_LINE_LENGTH:]
        # A small write is a redraw or a dot. In a flood, the lines at both ends are cut at random.
        if len(chunk) > _MAX_LINE_LENGTH and len(lines) > 2:
            lines = lines[1:-1]
        for line in lines:
            stable_text = _VOLATILE_TEXT.sub(b"", line[-_MAX_LINE_LENGTH:])
            if stable_text and stable_text not in self._seen_lines:
                self._seen_lines[stable_text] = None
                if len(self._seen_lines) > _MAX_SEEN_LINES:
                    del self._seen_lines[next(iter(self._seen_lines))]
                self.on_progress(now)

    def on_progress(self, now: float) -> None:
        self._progress_at = now
        # The other ranks log their own errors just after a fault. Later progress shows a recovery.
        if self._fault_at is not None and now - self._fault_at > (self._grace or 0):
            self._fault_at = None

    def on_compiling(self, now: float) -> None:
        """Record that a compiler is busy. That defers an alarm, but shows no recovery from a fault."""
        self._compiling_at = now

    def on_error(self, now: float) -> None:
        """Record a fault: a rank has died, or has printed a fatal error."""
        self._fault_at = now

    def on_recovery(self) -> None:
        self._fault_at = None

    def on_result(self, now: float) -> None:
        self._result_at = now

    def set_end_reason(self, reason: EndReason | None, now: float) -> None:
        """Record why the runner wants this part to end, if it does."""
        if reason != self._end_reason:
            self._end_reason, self._told_to_end_at = reason, now

    def is_silent(self, now: float) -> bool:
        return bool(self._silence and now - max(self._progress_at, self._compiling_at) > self._silence)

    @property
    def has_fault(self) -> bool:
        """Whether the attempt has had a fault from which it has not recovered."""
        return self._fault_at is not None

    def alarm(self, now: float) -> Alarm | None:
        if self._result_at is not None:
            if now - self._result_at > _EXIT_TIMEOUT:
                return Alarm("exit", f"did not exit within {_EXIT_TIMEOUT:g} s of its result")
            return None
        if self._end_reason == "done":
            return Alarm("done", "the other parts have passed")
        if self._end_reason == "failure" and now - self._told_to_end_at > _PEER_GRACE:
            return Alarm("failure", "another part did not pass")
        active_at = max(self._progress_at, self._compiling_at)
        if self._fault_at is not None and self._grace and now - max(self._fault_at, active_at) > self._grace:
            return Alarm(
                "grace", f"the other processes made no progress for {self._grace:g} s (timeout.grace)"
            )
        if self._total and now - self._started_at > self._total:
            return Alarm("total", f"still running after {self._total:g} s (timeout.total)")
        if self._end_reason == "silence":
            return Alarm("silence", f"no progress in any part for {self._silence:g} s (timeout.silence)")
        if not self._has_peers and self.is_silent(now):
            return Alarm("silence", f"no progress for {self._silence:g} s (timeout.silence)")
        return None
