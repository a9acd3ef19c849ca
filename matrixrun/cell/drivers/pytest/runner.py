"""Runs a cell's tests in a session that has collected the whole suite, and decides how the attempt ends."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from matrixrun.cell import channel, debugger
from matrixrun.cell.driver import Failed, Skip
from matrixrun.cell.drivers.pytest import names
from matrixrun.cell.drivers.pytest.debugging import Debugging
from matrixrun.cell.drivers.pytest.listing import NotAsPlanned
from matrixrun.cell.drivers.pytest.live_output import LiveOutput
from matrixrun.cell.drivers.pytest.marks import missed_dependency
from matrixrun.cell.drivers.pytest.recorder import Recorder, errors_of, plain_error, skip_reason
from matrixrun.cell.drivers.pytest.session import (
    SessionPlugin,
    Wrapper,
    leave_cache_unchanged,
    move_junit_file,
)
from matrixrun.cell.drivers.pytest.shared_coverage import SharedCoverage
from matrixrun.cell.drivers.python import with_attributes
from matrixrun.core.config import CellConfig
from matrixrun.core.pytest_result import PLANNED

SESSION = "pytest session"  # The name under which an error that belongs to no test is reported.
_MAX_LISTED = 5


class Runner(SessionPlugin):
    """The main plugin of an attempt."""

    def __init__(self, config: CellConfig) -> None:
        super().__init__()
        self.config = config
        self.recorder = Recorder()
        self._folder = Path.cwd()
        self._arguments = [*names.targets(config.pytest), *config.pytest.args]
        self._coverage = SharedCoverage([self._arguments, config.env])
        self._status = 0
        self._stop_reason = ""  # What a plugin gave as its reason to fail the session.
        self._session_errors: list[channel.PytestError] = []

    @property
    def _test(self) -> str:
        return names.relative_to(self._folder, self.config.pytest.test or ".")

    @property
    def _planned(self) -> Mapping[str, Any]:
        planned: Mapping[str, Any] = self.config.pytest.raw.get(PLANNED, {})
        return planned

    def run_session(self) -> None:
        try:
            self._status = self.main(self._arguments, self.recorder, self._coverage, _SessionErrors(self))
        except (Exception, SystemExit, pytest.fail.Exception) as error:
            self.on_session_error(error)

    def on_session_error(self, error: BaseException) -> None:
        if isinstance(error, pytest.UsageError):
            # The parser's message begins with the usage text, and ends with the paths of the config.
            text = "\n".join(map(str, error.args))
            message = text.partition(": error: ")[2].partition("\n")[0] or text
            self._session_errors.append(plain_error("UsageError", message, "config"))
        elif isinstance(error, pytest.exit.Exception | pytest.Session.Interrupted):
            self._session_errors.append(plain_error(type(error).__name__, str(error), "bug"))
        else:
            is_wrapper = type(error).__name__ == "ConftestImportFailure"
            self._session_errors += errors_of(error.__cause__ or error if is_wrapper else error)

    @pytest.fixture(scope="session")
    def cell_config(self) -> Any:
        """The config of the matrixrun cell that this test runs in."""
        return with_attributes(dict(self.config.raw))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Wrapper:
        outcome = yield
        leave_cache_unchanged(session.config)
        if outcome.excinfo:
            move_junit_file(session.config, None)
            if isinstance(outcome.excinfo[1], pytest.UsageError):
                self._record_uncollected(session)
        else:
            self.listing.finish(session)
            self.on_collected(session)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._stop_reason = session.shouldfail if isinstance(session.shouldfail, str) else ""

    def on_collected(self, session: pytest.Session) -> None:
        """Reduce the session to the cell's own tests."""
        config, listing = session.config, self.listing
        try:
            selected = listing.select(self._test, self._planned)
        except NotAsPlanned as error:
            self._session_errors.append(plain_error(type(error).__name__, str(error), "config"))
            selected = []
        session.items[:] = [item for name in selected for item in listing.tests[name]]
        session.testscollected = len(session.items)
        by_node_id = {item.nodeid: name for name in selected for item in listing.tests[name]}
        self.recorder.begin(by_node_id)
        self._record_uncollected(session)
        self._coverage.begin(self._test, self._planned.get("cells", 0))
        config.pluginmanager.register(LiveOutput(config, by_node_id, would_capture=self.would_capture))
        if self._planned.get("cells", 1) > 1:
            move_junit_file(config, os.environ.get("MATRIXRUN_OUT"))
        if len(selected) > 1 and not self._planned.get("is_listed", True):
            channel.note("Its tests share one cell, because planning could not collect them.")
        # The attempt already is a process for this test, and pytest-forked would hide its output.
        if len(session.items) == 1 and not session.items[0].get_closest_marker("xfail"):
            config.option.forked = False
        self._report_timeouts()
        if debugger.is_enabled():
            config.pluginmanager.register(Debugging(config))
        channel.send(channel.PhaseStarted("run"))

    def _record_uncollected(self, session: pytest.Session) -> None:
        """Record the cell's own files that failed or skipped whole, and make pytest forget the others."""
        own = []
        for name, report in self.listing.uncollected.items():
            if names.contains(name, self._test) or names.contains(self._test, name):
                own.append(report)
                if report.skipped:
                    self.recorder.update(name, outcome="skipped", reason=skip_reason(report))
                elif error := self.listing.errors.get(name):
                    self.recorder.fail(name, errors_of(error))
                else:
                    self.recorder.fail(name, [plain_error("CollectError", report.longreprtext, "bug")])
        session.testsfailed = sum(report.failed for report in own)
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            for category in ("error", "skipped", "warnings", "deselected"):
                if kept := [report for report in terminal.stats.pop(category, ()) if report in own]:
                    terminal.stats[category] = kept

    def _report_timeouts(self) -> None:
        """Give a cause to the timeouts of pytest-timeout's method `thread`, which ends the process."""
        plugin: Any = sys.modules.get("pytest_timeout")
        if not (end_process := getattr(plugin, "timeout_timer", None)):
            return

        def report_and_end(item: pytest.Item, settings: Any) -> None:
            if not plugin.is_debugging():
                error = plain_error("Failed", f"Timeout (>{settings.timeout}s) from pytest-timeout.", "hang")
                self.recorder.fail(self.recorder.current, [error])
                channel.send(channel.Result(cause=error.cause))
            end_process(item, settings)

        plugin.timeout_timer = report_and_end

    def raise_unless_passed(self) -> None:
        """Raise `Failed` or `Skip`. A pass needs both pytest's reports and its exit status to show one."""
        if self.recorder.is_in_fork:
            os._exit(self._status)
        self._fail_missed_dependencies()
        if errors := self._session_errors + self._coverage.errors() or self._unexplained_errors():
            self.recorder.fail(SESSION, errors)
        reports = self.recorder.reports.values()
        if errors := [error for report in reports for error in report.errors]:
            text = "\n".join(error.traceback or str(error.cause) for error in errors)
            raise Failed(text, vars(errors[0].cause))
        tests = [report for report in reports if report.subtest is None]
        if not any(test.outcome in ("passed", "xpassed") for test in tests):
            raise Skip("; ".join(list(dict.fromkeys(test.reason for test in tests))[:_MAX_LISTED]))

    def _unexplained_errors(self) -> list[channel.PytestError]:
        """Return an error for a test that has no result, or an exit status that no failure explains."""
        reports = self.recorder.reports.values()
        has_failure = any(report.errors for report in reports)
        if self._stop_reason and not has_failure:
            return [plain_error("SessionFailed", self._stop_reason, "bug")]
        missing = [report.name for report in reports if report.outcome == "not_run"]
        if missing or not reports:
            listed = ", ".join(missing[:_MAX_LISTED]) or self._test
            hint = "" if missing else "; if it depends on the node or its GPUs, set pytest.per=file"
            return [plain_error("NoTests", f"pytest ran no test for {listed}{hint}", "config")]
        if self._status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) or has_failure:
            return []
        message = f"no test failed, but a plugin or a conftest.py set pytest's exit status to {self._status}"
        return [plain_error("SessionFailed", message, "bug")]

    def _fail_missed_dependencies(self) -> None:
        reports, tests = self.recorder.reports, self.listing.tests
        for report in [report for report in reports.values() if report.outcome == "skipped"]:
            others = (items[0] for name, items in tests.items() if (name, None) not in reports)
            if report.name in tests and (
                other := missed_dependency(tests[report.name][0], report.reason, others)
            ):
                message = f"it depends on {other}, which is in another cell; set pytest.test to their folder"
                self.recorder.fail(report.name, [plain_error("MissedDependency", message, "config")])


class _SessionErrors:
    """A plugin that passes on the exceptions that pytest would reduce to an exit status."""

    def __init__(self, runner: Runner) -> None:
        self._report = runner.on_session_error

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_parse(self) -> Wrapper:
        outcome = yield
        if outcome.excinfo and type(outcome.excinfo[1]).__name__ in ("UsageError", "ConftestImportFailure"):
            self._report(outcome.excinfo[1])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Wrapper:
        outcome = yield
        if outcome.excinfo and isinstance(outcome.excinfo[1], pytest.UsageError):
            self._report(outcome.excinfo[1])

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._report(excinfo.value)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._report(excinfo.value)
