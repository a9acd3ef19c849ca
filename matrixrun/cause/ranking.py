"""Chooses the cause among a log's errors: the first telling one that the program did not survive."""

import re
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any

from matrixrun.cause.cause import Cause
from matrixrun.cause.prefixes import Speaker

# Lines of ordinary output after an error that show that the program went on.
_SOME_PROGRESS = 3
_MORE_PROGRESS = 10
_FRESH_START = 50
_MAX_OPEN = 32
_FAULT_HANDLER = "Fatal Python error"
_MAX_FAULTS = 10_000
_ABOUT_A_REFUSAL = re.compile(r"(?i)\b[45]\d\d\b|status|error|\.ok\b")


class Weight(IntEnum):
    """How much an error tells."""

    NOISE = 0
    WRAPPER = 1  # only that something else failed
    SYMPTOM = 2  # what a process sees when another fails, but the cause if none did
    KILL = 3  # a process was killed, and nobody says why
    ROOT = 4


class Form(Enum):
    """How an error was printed."""

    UNCAUGHT = auto()  # a traceback with no sign that anyone caught it
    LOGGED = auto()  # a traceback in a log record at ERROR or above
    HANDLED = auto()  # one in a record below ERROR, which is never a cause
    BACKGROUND = auto()  # a thread's or task's traceback, which ends no process
    DOUBTFUL = auto()  # a traceback right after a warning, or one that the program seems to have got over
    MENTION = auto()  # one line, with no traceback
    NATIVE = auto()  # a signal, or a message from outside Python
    REPORTED = auto()  # a test failure in pytest's report, or a member of an exception group


_HEALTHY_AFTER = {Form.DOUBTFUL: 5, Form.MENTION: 10, Form.LOGGED: 20, Form.BACKGROUND: 20}


@dataclass(frozen=True)
class Error:
    order: int
    cause: Cause
    weight: Weight
    form: Form
    speaker: Speaker
    fatal: bool  # the log shows that it ended its process or engine
    progress: int  # lines of ordinary output before it was last seen

    @property
    def is_ignored(self) -> bool:
        return self.weight is Weight.NOISE or self.form is Form.HANDLED

    def with_cause(self, **changes: Any) -> "Error":
        return replace(self, cause=replace(self.cause, **changes))

    @cached_property
    def fault(self) -> str:
        """Equal for repeats."""
        return re.sub(r"0x[0-9a-f]+|\d+", "", str(self.cause)[:200])


class Ranking:
    """Folds errors into the best so far. The latest stay open, since later lines may amend them."""

    def __init__(self) -> None:
        self._settled: Error | None = None
        self._open: dict[int, Error] = {}
        self._faults: set[int] = set()
        self.fatal_lines = 0
        self.ranked = False

    def copy(self) -> "Ranking":
        """For a look ahead. Its counters mean nothing."""
        other = Ranking()
        other._settled, other._open = self._settled, dict(self._open)
        return other

    def add(self, error: Error) -> None:
        self._open[error.order] = error
        if len(self._open) > _MAX_OPEN:
            self._settled = _prefer(self._settled, self._open.pop(next(iter(self._open))))
        self.count(error)

    def count(self, error: Error) -> None:
        """Tell the watchdog, if the error should end a process."""
        ends_process = error.fatal or error.form in (Form.UNCAUGHT, Form.LOGGED, Form.NATIVE)
        if error.is_ignored or not ends_process:
            return
        self.ranked |= error.speaker.ranked
        if (fault := hash(error.fault)) not in self._faults:
            if len(self._faults) >= _MAX_FAULTS:
                self._faults.clear()
            self._faults.add(fault)
            self.fatal_lines += 1

    def amend(self, error: Error) -> None:
        if error.order in self._open:
            self._open[error.order] = error

    def doubt_logged(self) -> None:
        """The program has shown that it went on after the errors that it only logged."""
        for order, error in self._open.items():
            if error.form is Form.LOGGED and not error.fatal:
                self._open[order] = replace(error, form=Form.DOUBTFUL)

    def cause(self, progress: int) -> Cause | None:
        best = self._settled
        for error in self._open.values():
            best = _prefer(best, error)
        return None if best is None or _is_outlived(best, progress) else best.cause


def _is_outlived(error: Error, progress: int) -> bool:
    limit = None if error.fatal else _HEALTHY_AFTER.get(error.form)
    return limit is not None and progress - error.progress >= limit


def _prefer(best: Error | None, new: Error) -> Error | None:
    if new.is_ignored:
        return best
    if best is None:
        return new
    if _is_retelling(best, new):
        return _merge(best, new)
    if new.weight is Weight.WRAPPER:
        return _after_wrapper(best, new)
    if new.weight < best.weight and _confirms(new, best):
        return replace(best, fatal=True, progress=new.progress)
    if new.weight is Weight.KILL and best.weight is Weight.SYMPTOM:
        # Peers notice a kill at once. After a timeout, a kill is only the cleanup.
        return best if re.search(r"(?i)time[d ]*out", str(best.cause)) else new
    if new.weight > best.weight and (best.weight is Weight.WRAPPER or new.form is not Form.MENTION):
        return new
    return new if _survived(best, new) else best


def _confirms(new: Error, old: Error) -> bool:
    """Whether `new` is the death that `old` led to."""
    return new.cause.kind == "crash" and (old.fatal or new.progress - old.progress < _MORE_PROGRESS)


def _is_retelling(best: Error, new: Error) -> bool:
    if best.fault == new.fault:
        return True
    if best.cause.type == new.cause.type and new.cause.type.startswith("SIG"):
        return True
    # torch's watchdog thread prints a CUDA error too, before or after Python raises it.
    native, other = (best, new) if best.form is Form.NATIVE else (new, best)
    message = other.cause.message[:60]
    telling = other.weight > Weight.WRAPPER and len(message) > 20
    return native.form is Form.NATIVE and telling and message in native.cause.message


def _merge(best: Error, new: Error) -> Error:
    if new.cause.message.startswith(_FAULT_HANDLER) and _FAULT_HANDLER not in best.cause.message:
        return best.with_cause(message=f"{new.cause.message}\n{best.cause.message}")
    fuller = best.cause.code is None and new.cause.code is not None and new.weight >= best.weight
    kept = new if fuller or best.form is Form.DOUBTFUL else best
    form = new.form if new.form in (Form.UNCAUGHT, Form.REPORTED) else kept.form
    return replace(kept, form=form, fatal=best.fatal or new.fatal, progress=new.progress)


def _after_wrapper(best: Error, wrapper: Error) -> Error:
    tells_of_death = wrapper.cause.kind == "crash"
    if best.weight is Weight.WRAPPER and best.cause.kind == "crash" and not tells_of_death:
        return wrapper
    if _confirms(wrapper, best):
        return replace(best, fatal=True, progress=wrapper.progress)
    if tells_of_death or best.speaker.logger:
        if _is_outlived(best, wrapper.progress):
            return wrapper
        return (
            replace(best, form=Form.UNCAUGHT)
            if (best.form, wrapper.form) == (Form.LOGGED, Form.UNCAUGHT)
            else best
        )
    caught = best.form in _HEALTHY_AFTER and not best.fatal
    return wrapper if caught and wrapper.progress - best.progress >= _SOME_PROGRESS else best


def _survived(old: Error, new: Error) -> bool:
    """Whether the program got over `old`, so that `new` is a failure of its own."""
    progress = new.progress - old.progress
    if old.form is Form.REPORTED:
        return False
    if old.form is Form.DOUBTFUL:
        return True
    if old.fatal:
        return progress >= _FRESH_START and new.weight >= old.weight and new.form is not Form.MENTION
    if old.form is Form.LOGGED and old.cause.kind == "config" and new.cause.kind == "assertion":
        # A refused request explains a test's assertion only if that is about the refusal.
        return not _ABOUT_A_REFUSAL.search(f"{new.cause.message} {new.cause.code}")
    if new.form in (Form.MENTION, Form.BACKGROUND):
        return progress >= (_MORE_PROGRESS if old.form in _HEALTHY_AFTER else _FRESH_START)
    if old.form in (Form.MENTION, Form.BACKGROUND):
        return new.weight >= old.weight or progress >= _SOME_PROGRESS
    one_plain_program = not (old.speaker.ranked or old.speaker.logger or new.form is Form.NATIVE)
    if one_plain_program:
        # Its output may sit in a buffer, so that two tracebacks look adjacent though much came between.
        return new.weight >= old.weight or old.form is Form.LOGGED or progress > 0
    if new.fatal and new.weight is Weight.ROOT and new.form is not Form.NATIVE:
        return progress > 0
    return progress >= (_SOME_PROGRESS if new.weight >= old.weight else _MORE_PROGRESS)
