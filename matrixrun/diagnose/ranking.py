"""Picks the root cause among a log's errors: the first specific one that the program did not recover from."""

import re
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any

from matrixrun.core.cause import Cause
from matrixrun.diagnose.prefixes import LogSource

# "Progress" counts lines of ordinary output. The more follow an error, the likelier the program recovered.
_SOME_PROGRESS = 3
_MORE_PROGRESS = 10
_RESTART_PROGRESS = 50
_MAX_RECENT = 32
_FAULT_HANDLER = "Fatal Python error"
_MAX_FINGERPRINTS = 10_000
_ABOUT_HTTP_ERROR = re.compile(r"(?i)\b[45]\d\d\b|status|error|\.ok\b")


class Specificity(IntEnum):
    """How much an error explains about the failure, from least to most."""

    NOISE = 0
    WRAPPER = 1  # only reports that something else failed
    SYMPTOM = 2  # what a process sees when a peer fails; the cause only if no peer did
    KILL = 3  # a process was killed, and the log gives no reason
    ROOT = 4


class PrintedAs(Enum):
    """How an error was printed."""

    UNCAUGHT = auto()  # a traceback with no sign that anyone caught it
    LOGGED = auto()  # a traceback in a log record at ERROR or above
    HANDLED = auto()  # a traceback in a record below ERROR, which is never a cause
    BACKGROUND = auto()  # a thread's or task's traceback, which ends no process
    MAYBE_HANDLED = auto()  # a traceback right after a warning, or one followed by a test that passed
    REJECTED = auto()  # the error of one request, which a server refused
    MENTION = auto()  # one line, with no traceback
    UNCLASSIFIED = auto()  # one line that reports an error of no known type or kind
    NATIVE = auto()  # a signal, or a message from outside Python
    REPORTED = auto()  # a test failure in pytest's report, or a member of an exception group


# After this much progress, a non-fatal error is no longer a cause.
_RECOVERED_AFTER = {
    PrintedAs.UNCLASSIFIED: 1,
    PrintedAs.MAYBE_HANDLED: 5,
    PrintedAs.REJECTED: 5,
    PrintedAs.MENTION: 10,
    PrintedAs.LOGGED: 20,
    PrintedAs.BACKGROUND: 20,
}
_ONLY_LOGGED = (PrintedAs.LOGGED, PrintedAs.MENTION, PrintedAs.UNCLASSIFIED)


@dataclass(frozen=True)
class LogError:
    order: int  # its position among the log's errors
    cause: Cause
    specificity: Specificity
    printed_as: PrintedAs
    source: LogSource
    fatal: bool  # the log shows that it ended its process or engine
    progress: int  # lines of ordinary output before it was last seen

    @property
    def is_ignored(self) -> bool:
        return self.specificity is Specificity.NOISE or self.printed_as is PrintedAs.HANDLED

    def with_cause(self, **changes: Any) -> "LogError":
        return replace(self, cause=replace(self.cause, **changes))

    def as_wrapper(self) -> "LogError":
        return replace(self, specificity=min(self.specificity, Specificity.WRAPPER))

    @cached_property
    def fingerprint(self) -> str:
        """The error's text without numbers, which is equal for repeats."""
        return re.sub(r"0x[0-9a-f]+|\d+", "", str(self.cause)[:200])


class ErrorRanking:
    """Keeps the recent errors, which later lines may amend, and only the best of the older ones."""

    def __init__(self) -> None:
        self._best_older: LogError | None = None
        self._recent: dict[int, LogError] = {}
        self._fingerprints: set[int] = set()
        self.fatal_errors = 0
        self.logged_errors = 0
        self.fatal_in_worker = False

    def copy(self) -> "ErrorRanking":
        """Return a copy for computing a provisional cause. The counters are not copied."""
        other = ErrorRanking()
        other._best_older, other._recent = self._best_older, dict(self._recent)
        return other

    def add(self, error: LogError) -> None:
        self._recent[error.order] = error
        if len(self._recent) > _MAX_RECENT:
            self._best_older = _prefer(self._best_older, self._recent.pop(next(iter(self._recent))))
        self.count_if_fatal(error)

    def count_if_fatal(self, error: LogError) -> None:
        """Count an error that should end a process. The supervisor's hang detection reads the count."""
        looks_fatal = error.printed_as in (PrintedAs.UNCAUGHT, PrintedAs.LOGGED, PrintedAs.NATIVE)
        if error.is_ignored or not (error.fatal or looks_fatal):
            return
        # vLLM logs some tracebacks at ERROR level and goes on, such as that of a failed NVLink query.
        if error.printed_as is PrintedAs.LOGGED and not error.fatal:
            self.logged_errors += 1
            return
        self.fatal_in_worker |= error.source.from_worker
        if (fingerprint := hash(error.fingerprint)) not in self._fingerprints:
            if len(self._fingerprints) >= _MAX_FINGERPRINTS:
                self._fingerprints.clear()
            self._fingerprints.add(fingerprint)
            self.fatal_errors += 1

    def amend(self, error: LogError) -> None:
        if error.order in self._recent:
            self._recent[error.order] = error

    def mark_logged_as(self, printed_as: PrintedAs) -> None:
        """Downgrade the errors that were only logged, because the program has continued after them."""
        for order, error in self._recent.items():
            if error.printed_as in _ONLY_LOGGED and not error.fatal:
                self._recent[order] = replace(error, printed_as=printed_as)

    def cause(self, progress: int, *, may_be_healthy: bool) -> Cause | None:
        best = self._best_older
        for error in self._recent.values():
            best = _prefer(best, error)
        if best is None or _has_recovered(best, progress):
            return None
        return None if may_be_healthy and best.printed_as is PrintedAs.REJECTED else best.cause


def _has_recovered(error: LogError, progress: int) -> bool:
    limit = None if error.fatal else _RECOVERED_AFTER.get(error.printed_as)
    return limit is not None and progress - error.progress >= limit


def _prefer(best: LogError | None, new: LogError) -> LogError | None:
    """Return the better candidate for the root cause. `new` was printed after `best`."""
    if new.is_ignored:
        return best
    if best is None:
        return new
    if _is_duplicate(best, new):
        return _merge(best, new)
    if best.printed_as is PrintedAs.UNCLASSIFIED:
        if new.cause.type == "SIGABRT" and new.progress - best.progress < _SOME_PROGRESS:
            # A program prints its reason before it aborts.
            return replace(new, order=best.order, cause=replace(best.cause, kind="crash"))
        if _has_recovered(best, new.progress):
            return new
    if new.printed_as in (PrintedAs.UNCLASSIFIED, PrintedAs.REJECTED):
        return new if _has_recovered(best, new.progress) or best.printed_as is PrintedAs.REJECTED else best
    if best.printed_as is PrintedAs.UNCLASSIFIED and new.specificity > Specificity.WRAPPER:
        return new
    if best.printed_as is PrintedAs.REJECTED:
        return new
    if new.specificity is Specificity.WRAPPER:
        return _prefer_with_wrapper(best, new)
    if new.specificity < best.specificity and _is_crash_after(new, best):
        return replace(best, fatal=True, progress=new.progress)
    if new.specificity is Specificity.KILL and best.specificity is Specificity.SYMPTOM:
        # Peers notice a kill at once. After a timeout, a kill is only the cleanup.
        return best if re.search(r"(?i)time[d ]*out", str(best.cause)) else new
    can_replace = best.specificity is Specificity.WRAPPER or new.printed_as is not PrintedAs.MENTION
    if can_replace and new.specificity > best.specificity:
        return new
    return new if _is_new_failure(best, new) else best


def _is_crash_after(new: LogError, old: LogError) -> bool:
    """Whether `new` is the crash, or the peers' timeout, that `old` led to."""
    # The other ranks go on printing until they need the one that ran out of memory or lost its GPU.
    if new.cause.kind == "distributed" and old.cause.kind in ("oom", "cuda"):
        return new.progress - old.progress < _RESTART_PROGRESS
    return new.cause.kind == "crash" and (old.fatal or new.progress - old.progress < _MORE_PROGRESS)


def _is_duplicate(best: LogError, new: LogError) -> bool:
    if best.fingerprint == new.fingerprint:
        return True
    if best.cause.type == new.cause.type and new.cause.type.startswith("SIG"):
        return True
    # torch's watchdog thread prints a CUDA error too, before or after Python raises it.
    native, other = (best, new) if best.printed_as is PrintedAs.NATIVE else (new, best)
    message = other.cause.message[:60]
    is_specific = other.specificity > Specificity.WRAPPER and len(message) > 20
    return native.printed_as is PrintedAs.NATIVE and is_specific and message in native.cause.message


def _merge(best: LogError, new: LogError) -> LogError:
    """Combine two printings of one error, and keep the more informative one."""
    if new.cause.message.startswith(_FAULT_HANDLER) and _FAULT_HANDLER not in best.cause.message:
        return best.with_cause(message=f"{new.cause.message}\n{best.cause.message}")
    adds_code = best.cause.code is None and new.cause.code is not None and new.specificity >= best.specificity
    kept = new if adds_code or best.printed_as in (PrintedAs.MAYBE_HANDLED, PrintedAs.REJECTED) else best
    ends_program = new.printed_as in (PrintedAs.UNCAUGHT, PrintedAs.REPORTED)
    printed_as = new.printed_as if ends_program else kept.printed_as
    return replace(kept, printed_as=printed_as, fatal=best.fatal or new.fatal, progress=new.progress)


def _prefer_with_wrapper(best: LogError, wrapper: LogError) -> LogError:
    is_crash = wrapper.cause.kind == "crash"
    if best.specificity is Specificity.WRAPPER and best.cause.kind == "crash" and not is_crash:
        return wrapper
    if _is_crash_after(wrapper, best):
        return replace(best, fatal=True, progress=wrapper.progress)
    if is_crash or best.source.logger:
        if _has_recovered(best, wrapper.progress):
            return wrapper
        if best.printed_as is PrintedAs.LOGGED and wrapper.printed_as is PrintedAs.UNCAUGHT:
            return replace(best, printed_as=PrintedAs.UNCAUGHT)
        return best
    caught = best.printed_as in _RECOVERED_AFTER and not best.fatal
    return wrapper if caught and wrapper.progress - best.progress >= _SOME_PROGRESS else best


def _is_new_failure(old: LogError, new: LogError) -> bool:
    """Whether the program recovered from `old`, so that `new` is a separate failure."""
    progress, as_specific = new.progress - old.progress, new.specificity >= old.specificity
    if old.printed_as is PrintedAs.REPORTED:
        return False
    if old.printed_as is PrintedAs.MAYBE_HANDLED:
        return True
    if old.fatal:
        return progress >= _RESTART_PROGRESS and as_specific and new.printed_as is not PrintedAs.MENTION
    if old.printed_as is PrintedAs.LOGGED and old.cause.kind == "config" and new.cause.kind == "assertion":
        # A rejected request explains a failed assertion only if the assertion is about the response.
        return not _ABOUT_HTTP_ERROR.search(f"{new.cause.message} {new.cause.code}")
    if new.printed_as in (PrintedAs.MENTION, PrintedAs.BACKGROUND):
        return progress >= (_MORE_PROGRESS if old.printed_as in _RECOVERED_AFTER else _RESTART_PROGRESS)
    if old.printed_as in (PrintedAs.MENTION, PrintedAs.BACKGROUND):
        return as_specific or progress >= _SOME_PROGRESS
    if not (old.source.from_worker or old.source.logger or new.printed_as is PrintedAs.NATIVE):
        # A plain script may buffer stdout, so its tracebacks can look adjacent although it made progress.
        return as_specific or old.printed_as is PrintedAs.LOGGED or progress > 0
    if new.fatal and new.specificity is Specificity.ROOT and new.printed_as is not PrintedAs.NATIVE:
        return progress > 0
    return progress >= (_SOME_PROGRESS if as_specific else _MORE_PROGRESS)
