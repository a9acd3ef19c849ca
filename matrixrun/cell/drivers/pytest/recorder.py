"""Turns pytest's reports into a message to the supervisor for each test and subtest."""

import dataclasses
import os
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from matrixrun.cell import channel
from matrixrun.cell.channel import PytestError, PytestReport
from matrixrun.cell.drivers.pytest.session import Wrapper
from matrixrun.core.cause import Cause

_MAX_MESSAGE_LENGTH = 2000
_MAX_TRACEBACK_LENGTH = 50_000
_MAX_ERRORS = 50  # For each report, which has to fit in one message.
_SUBTESTS_FAILED = "failed subtest"
# A test's set-up, call and teardown each have an outcome. The earliest in this order is the test's.
_PRECEDENCE = ("failed", "xfailed", "xpassed", "skipped", "passed", "not_run")
# A report keeps its errors as plain values, since pytest-forked and subtests serialise it.
_ERRORS = "matrixrun_errors"


def plain_error(type: str, message: str, kind: str) -> PytestError:
    return PytestError(Cause(type=type, message=message.strip()[:_MAX_MESSAGE_LENGTH], kind=kind))


def errors_of(exception: BaseException) -> list[PytestError]:
    return [_with_traceback(*fields) for fields in _describe(exception)]


def _with_traceback(type: str, message: str, text: str) -> PytestError:
    return PytestError(plain_error(type, message, "bug").cause, text)


def _describe(exception: BaseException) -> Iterator[tuple[str, str, str]]:
    """Yield the type, message and traceback of an exception, or of each member of a group.

    The traceback has Python's usual form, whatever `--tb` is, so the cause is found as for any cell.
    """
    if isinstance(exception, BaseExceptionGroup):
        for member in exception.exceptions:
            yield from _describe(member)
        return
    report = traceback.TracebackException.from_exception(exception)
    frames = [frame for frame in report.stack if not {"_pytest", "pluggy"} & set(Path(frame.filename).parts)]
    report.stack = traceback.StackSummary.from_list(frames or report.stack)
    text, half = "".join(report.format()).rstrip(), _MAX_TRACEBACK_LENGTH // 2
    if len(text) > _MAX_TRACEBACK_LENGTH:
        text = f"{text[:half]}\n{text[-half:]}"
    yield type(exception).__name__, getattr(exception, "msg", None) or str(report), text


def skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail).removeprefix("reason: ")
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
    return str(reason).removeprefix("Skipped: ")


class Recorder:
    """A plugin that reports each result at once, so that a later crash loses none."""

    def __init__(self) -> None:
        self.reports: dict[tuple[str, str | None], PytestReport] = {}  # By test and subtest.
        self.current = ""  # The test that started last.
        self._names: Mapping[str, str] = {}  # By pytest's own id.
        self._pid = 0

    def begin(self, names: Mapping[str, str]) -> None:
        self._names, self._pid = names, os.getpid()
        for name in names.values():
            self.update(name)

    @property
    def is_in_fork(self) -> bool:
        """Whether a test has forked this process."""
        return self._pid not in (0, os.getpid())

    def update(self, name: str, subtest: str | None = None, **changes: Any) -> None:
        report = self.reports.get((name, subtest)) or PytestReport(name=name, subtest=subtest)
        report = self.reports[name, subtest] = dataclasses.replace(report, **changes)
        if not self.is_in_fork:
            channel.send(report)

    def fail(self, name: str, errors: list[PytestError], subtest: str | None = None) -> None:
        earlier = self.reports.get((name, subtest))
        errors = [*(earlier.errors if earlier else ()), *errors]
        if len(errors) > _MAX_ERRORS:
            errors[_MAX_ERRORS - 1 :] = [plain_error("Failed", "it has further errors", "bug")]
        self.update(name, subtest, outcome="failed", reason="", errors=errors)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.current = self._names.get(nodeid, nodeid)
        self.update(self.current, is_running=True)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.update(self._names.get(nodeid, nodeid), is_running=False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Wrapper:
        outcome = yield
        if not outcome.excinfo and call.excinfo and not outcome.get_result().skipped:
            setattr(outcome.get_result(), _ERRORS, list(_describe(call.excinfo.value)))

    # Other plugins, such as those that run a test again, change a report before this hook reads it.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = self._names.get(report.nodeid, report.nodeid)
        subtest = self._name_subtest(name, report) if hasattr(report, "context") else None
        before = self.reports.get((name, subtest)) or PytestReport(name=name)
        changes: dict[str, Any] = {"seconds": round(before.seconds + report.duration, 3)}
        if subtest is None:
            changes["properties"] = [[str(key), str(value)] for key, value in report.user_properties]
        if report.failed:
            self._on_failure(name, subtest, report)
        elif report.skipped or (report.passed and report.when == "call"):
            is_expected_to_fail = hasattr(report, "wasxfail")
            outcomes = ("xfailed", "xpassed") if is_expected_to_fail else ("skipped", "passed")
            if _PRECEDENCE.index(outcomes[report.passed]) < _PRECEDENCE.index(before.outcome):
                changes["outcome"] = outcomes[report.passed]
                changes["reason"] = skip_reason(report) if report.skipped or is_expected_to_fail else ""
        self.update(name, subtest, **changes)

    def _on_failure(self, name: str, subtest: str | None, report: pytest.TestReport) -> None:
        errors = [_with_traceback(*fields) for fields in getattr(report, _ERRORS, ())]
        if not errors and not (_SUBTESTS_FAILED in report.longreprtext and self._has_failed_subtest(name)):
            errors = [plain_error("Failed", report.longreprtext, "assertion")]
        self.fail(name, errors, subtest)
        if subtest is not None:
            self.fail(name, [])

    def _has_failed_subtest(self, name: str) -> bool:
        return any(
            test == name and subtest and self.reports[test, subtest].errors for test, subtest in self.reports
        )

    def _name_subtest(self, name: str, report: pytest.TestReport) -> str:
        """Return the subtest's message and parameters. Several subtests may have the same, or none."""
        title = (report.head_line or "").removeprefix(report.location[2]).strip()[:_MAX_MESSAGE_LENGTH]
        return f"{title} #{len(self.reports)}" if (name, title) in self.reports else title
