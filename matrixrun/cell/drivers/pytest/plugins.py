"""What matrixrun adds to pytest: one plugin that lists tests, and one that runs a cell's."""

import os
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from matrixrun.cell import channel
from matrixrun.cell.driver import Config, Failed, Skip
from matrixrun.cell.drivers.python import with_attributes
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig
from matrixrun.diagnose.signature import signature

_MAX_NAMED = 5


def name_of(node: pytest.Item | pytest.Collector) -> str:
    """Its node id, but from the working folder as on a command line, and not from pytest's rootdir."""
    _, colons, rest = node.nodeid.partition("::")
    return os.path.relpath(node.path) + colons + rest


class _Plugin:
    def main(self, arguments: list[str]) -> int:
        # A project's `-x` would let a known failure hide the rest of its file.
        return int(pytest.main(["--maxfail=0", *arguments], plugins=[self]))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        """A project's `-n auto` would move the test to a worker, where this plugin is not."""
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
        config.option.color = "no"
        yield


class Collector(_Plugin):
    """`unread` are the files that failed or skipped as a whole. On a node they may well be importable."""

    def __init__(self) -> None:
        self.tests: list[str] = []
        self.unread: list[str] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.get_result().passed and not isinstance(collector, pytest.Session):
            self.unread.append(name_of(collector))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.tests = [name_of(item) for item in session.items]


class Runner(_Plugin):
    def __init__(self, config: Config) -> None:
        cell = CellConfig(config)
        self._config = config
        self._test = _normal(cell.pytest.test or "")
        self.target = self._test.partition("::")[0]
        # Of a file, `pytest.tests` may have asked for a class or a test only.
        asked = [_normal(each) for each in cell.pytest.tests]
        around = [each for each in asked if _holds(each, self._test)]
        self._wanted = [] if around else [each for each in asked if _holds(self._test, each)]
        self._passed = 0
        self._skips: list[str] = []
        self._failures: dict[str, BaseException | str] = {}

    @pytest.fixture(scope="session")
    def cell_config(self) -> Any:
        """The config of the matrixrun cell that this test runs in."""
        return with_attributes(self._config)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if report.skipped:
            self._skips.append(_skip_reason(report))

    def pytest_exception_interact(
        self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]
    ) -> None:
        if call.excinfo and isinstance(node, pytest.Collector):
            error = call.excinfo.value
            is_wrapper = isinstance(error, pytest.Collector.CollectError) and error.__cause__
            self._failures.setdefault(name_of(node), is_wrapper or error)

    # Last, so that the project's hooks, which add markers and the like, see the whole file.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        wanted = self._wanted or [self._test]
        items[:] = [item for item in items if any(_holds(each, name_of(item)) for each in wanted)]

    def pytest_runtest_logstart(self) -> None:
        channel.send(channel.PhaseStarted("run"))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if report.failed:
            self._failures.setdefault(
                name_of(item), call.excinfo.value if call.excinfo else report.longreprtext
            )
        elif report.skipped:
            self._skips.append(_skip_reason(report))
        elif report.when == "call":
            self._passed += 1

    def conclude(self, status: int) -> None:
        """Returns if the cell passed. The status decides, since a plugin may have retried a failure."""
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            if self._failures:
                self._fail()
            raise Failed(f"pytest exited with status {status}")
        if self._passed:
            return
        if self._skips:
            raise Skip("; ".join(list(dict.fromkeys(self._skips))[:_MAX_NAMED]))
        hint = "; if its id differs from run to run, use pytest.per=file" * ("[" in self._test)
        _fail_with("NoTests", f"pytest ran no test for {self._test}{hint}", "config")

    def _fail(self) -> NoReturn:
        first, *_ = failures = list(self._failures.values())
        # A rule for one test's error must not excuse another's, so this names none of the errors.
        if len(set(map(_fault, failures))) > 1:
            names = ", ".join(name.partition("::")[2] or name for name in list(self._failures)[:_MAX_NAMED])
            _fail_with("SeveralFailures", f"{len(failures)} tests failed in different ways: {names}", "bug")
        if isinstance(first, str):
            _fail_with("Failed", first.strip(), "assertion")
        # In Python's own form, whatever `--tb` says. The cause is then found in the log as for any cell,
        # where a dead worker's error outranks the wrapper that the test saw.
        report = traceback.TracebackException.from_exception(first)
        own = [frame for frame in report.stack if not {"_pytest", "pluggy"} & set(Path(frame.filename).parts)]
        report.stack = traceback.StackSummary.from_list(own or report.stack)
        raise Failed("".join(report.format()).rstrip())


def _fail_with(type: str, message: str, kind: str) -> NoReturn:
    raise Failed(f"{type}: {message}", {"type": type, "message": message, "kind": kind})


def _fault(failure: BaseException | str) -> str:
    return signature(Cause(type=type(failure).__name__, message=str(failure), kind="bug"))


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"pytest expects it to fail: {report.wasxfail}".removesuffix(": ")
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
    return str(reason).removeprefix("Skipped: ")


def _normal(name: str) -> str:
    path, colons, rest = name.partition("::")
    return os.path.relpath(path or ".") + colons + rest


def _holds(outer: str, name: str) -> bool:
    return outer in (".", name) or name.startswith((f"{outer}::", f"{outer}[", f"{outer}/"))
