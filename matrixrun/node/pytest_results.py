"""Gathers the results of a `pytest` cell's tests in the supervisor, and finds the cause of each error."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from matrixrun.cell.channel import TEST_MARKER, PytestError, PytestReport
from matrixrun.core.cause import Cause
from matrixrun.core.masking import Masker
from matrixrun.core.plural import plural
from matrixrun.core.pytest_result import SEVERAL_FAILURES, PytestResult
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.diagnose.signature import signature

_MAX_LISTED = 5
_MARKER = re.compile(rb"^" + re.escape(TEST_MARKER.rstrip().encode()) + rb" ?(.*?)\r?$", re.MULTILINE)
# With `faulthandler_exit_on_timeout`, C code prints this and ends the process, so the cell can send nothing.
_FAULTHANDLER_TIMEOUT = re.compile(rb"(Timeout \([\d:.]+\))!\r?\n(?:(?:Thread .*|  .*|\r?)\n)*\Z")


class PytestResults:
    def __init__(self, log: str, secrets: Mapping[str, str], patterns: ErrorPatterns) -> None:
        self._log_path, self._secrets, self._patterns = Path(log), secrets, patterns
        self._reports: dict[tuple[str, str | None], PytestReport] = {}
        self._causes: dict[tuple[str, str | None], list[Cause]] = {}

    def add(self, report: PytestReport) -> None:
        """A later report of a test replaces the earlier one."""
        self._reports[report.name, report.subtest] = report

    @property
    def has_errors(self) -> bool:
        return any(report.errors for report in self._reports.values())

    def find_causes(self, logged: Cause | None) -> Cause | None:
        """Find each error's cause, and return one for them all. `logged` is the whole log's cause."""
        failed = {key: report for key, report in self._reports.items() if report.errors}
        errors = [error for report in failed.values() for error in report.errors]
        if len(errors) == len(self._reports) == 1 and errors[0].traceback and logged:
            self._causes = {key: [logged] for key in failed}
        else:
            self._analyse_each(failed)
        causes = [cause for group in self._causes.values() for cause in group]
        if len(set(map(signature, causes))) <= 1:
            return next(iter(causes), None)
        # The message names none of the errors, so that it does not suggest a rule for only one of them.
        names = list(dict.fromkeys(name.partition("::")[2] or name for name, _ in failed))
        subject = f"{len(names)} tests" if len(names) > 1 else "1 test"
        message = f"{subject} failed in different ways: {', '.join(names[:_MAX_LISTED])}"
        return Cause(type=SEVERAL_FAILURES, message=message, kind="bug")

    def fail_running_test(self, cause: Cause) -> tuple[Cause, list[str]]:
        """Give the attempt's cause to the test during which it ended, if any. Return the cause, and notes."""
        key = next((key for key, report in self._reports.items() if report.is_running), None)
        if key is None:
            return cause, []
        if cause.kind not in ("crash", "hang") and (match := _FAULTHANDLER_TIMEOUT.search(self._read_log())):
            message = f"{match[1].decode()} from pytest's faulthandler_timeout."
            cause = Cause(type="Failed", message=message, kind="hang")
        self._reports[key] = dataclasses.replace(self._reports[key], outcome="failed", reason="")
        if signature(cause) not in map(signature, causes := self._causes.setdefault(key, [])):
            causes.append(cause)
        missed = sum(report.outcome == "not_run" for report in self._reports.values())
        note = f"{plural(missed, 'test')} did not run, because the attempt ended during {key[0]}."
        return cause, [note] if missed else []

    def results(self) -> tuple[PytestResult, ...]:
        return tuple(
            PytestResult(
                name=report.name,
                subtest=report.subtest,
                outcome=report.outcome,
                seconds=report.seconds,
                reason=report.reason,
                causes=tuple(dataclasses.replace(cause, line=None) for cause in self._causes.get(key, ())),
                properties=report.properties,
            )
            for key, report in self._reports.items()
        )

    def _analyse_each(self, failed: Mapping[tuple[str, str | None], PytestReport]) -> None:
        """Read a test's first error after its output, where a dead worker's error outranks a wrapper."""
        log, masker = self._read_log(), Masker(self._secrets)
        outputs, is_first = _split_by_test(log), True
        for key, report in failed.items():
            name = masker.mask_text(report.name).encode(errors="replace")
            first_line, output = outputs.pop(name if name in outputs else b"", (1, b""))
            for error in report.errors:
                text = masker.mask_text(error.traceback).encode(errors="replace")
                cause = self._analyse(error, output, text)
                line = None
                if is_first and cause.line:
                    line = _line_in_log(cause.line, first_line, output, text, log)
                self._causes.setdefault(key, []).append(dataclasses.replace(cause, line=line))
                output, is_first = b"", False

    def _read_log(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._log_path.read_bytes()
        return b""

    def _analyse(self, error: PytestError, output: bytes, traceback: bytes) -> Cause:
        if not traceback:
            return error.cause
        analyser = LogAnalyser(self._patterns)
        analyser.feed(output + traceback)
        return analyser.close() or error.cause


def _split_by_test(log: bytes) -> dict[bytes, tuple[int, bytes]]:
    """Return each test's first line and its output. A cell's only test has an empty name."""
    outputs: dict[bytes, tuple[int, bytes]] = {}
    name: bytes | None = b""
    start, line = 0, 1
    for marker in _MARKER.finditer(log):
        output = log[start : marker.start()]
        if name or (name is not None and not marker[1]):
            outputs[name] = (line, output)
        name, start, line = marker[1] or None, marker.start(), line + output.count(b"\n")
    return outputs


def _line_in_log(line: int, first_line: int, output: bytes, traceback: bytes, log: bytes) -> int | None:
    """Convert a line of a test's output followed by its traceback, which the cell prints at its end."""
    if line <= (output_lines := output.count(b"\n")):
        return first_line + line - 1
    position = log.find(traceback)
    return log.count(b"\n", 0, position) + line - output_lines if position >= 0 else None
