"""Two pytest plugins: one that lists tests, and one that runs a cell's tests."""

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

_MAX_LISTED = 5


def _node_id(node: pytest.Item | pytest.Collector) -> str:
    """Return the node's id relative to the working folder, as on a command line, and not to the rootdir."""
    _, colons, rest = node.nodeid.partition("::")
    return os.path.relpath(node.path) + colons + rest


class _Plugin:
    """Runs pytest with this plugin, and overrides the project's options that would break a cell."""

    def main(self, arguments: list[str]) -> int:
        # A project's `-x` would let a known failure hide the rest of its file.
        return int(pytest.main(["--maxfail=0", *arguments], plugins=[self]))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        """Turn off colour and xdist. An xdist worker would run the test without this plugin."""
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
        config.option.color = "no"
        yield


class CollectorPlugin(_Plugin):
    """Records the ids of the collected tests."""

    def __init__(self) -> None:
        self.tests: list[str] = []
        # Files that failed or skipped as a whole. They may still be importable on a node.
        self.uncollected: list[str] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.get_result().passed and not isinstance(collector, pytest.Session):
            self.uncollected.append(_node_id(collector))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.tests = [_node_id(item) for item in session.items]


class RunnerPlugin(_Plugin):
    """Runs only the cell's tests, and records how they ended."""

    def __init__(self, config: Config) -> None:
        cell = CellConfig(config)
        self._config = config
        self._test = _normalize(cell.pytest.test or "")
        self.target = self._test.partition("::")[0]
        # Within the cell's file, `pytest.tests` may select only some classes or tests.
        requested = [_normalize(name) for name in cell.pytest.tests]
        is_whole = any(_contains(name, self._test) for name in requested)
        self._selected = [] if is_whole else [name for name in requested if _contains(self._test, name)]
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
            if isinstance(error, pytest.Collector.CollectError):
                error = error.__cause__ or error
            self._failures.setdefault(_node_id(node), error)

    # This hook runs last, so that the project's hooks, such as those that add markers, see the whole file.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        selected = self._selected or [self._test]
        items[:] = [item for item in items if any(_contains(name, _node_id(item)) for name in selected)]

    def pytest_runtest_logstart(self) -> None:
        channel.send(channel.PhaseStarted("run"))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if report.failed:
            self._failures.setdefault(
                _node_id(item), call.excinfo.value if call.excinfo else report.longreprtext
            )
        elif report.skipped:
            self._skips.append(_skip_reason(report))
        elif report.when == "call":
            self._passed += 1

    def raise_unless_passed(self, status: int) -> None:
        """Raise `Failed` or `Skip`. The exit status decides, since a plugin may have retried a failure."""
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            if self._failures:
                self._raise_failure()
            raise Failed(f"pytest exited with status {status}")
        if self._passed:
            return
        if self._skips:
            raise Skip("; ".join(list(dict.fromkeys(self._skips))[:_MAX_LISTED]))
        hint = "; if its id differs from run to run, use pytest.per=file" if "[" in self._test else ""
        _fail_with("NoTests", f"pytest ran no test for {self._test}{hint}", "config")

    def _raise_failure(self) -> NoReturn:
        first, *_ = failures = list(self._failures.values())
        # A rule for one test's error must not excuse another's, so this names none of the errors.
        if len(set(map(_failure_signature, failures))) > 1:
            names = ", ".join(name.partition("::")[2] or name for name in list(self._failures)[:_MAX_LISTED])
            _fail_with("SeveralFailures", f"{len(failures)} tests failed in different ways: {names}", "bug")
        if isinstance(first, str):
            _fail_with("Failed", first.strip(), "assertion")
        # The traceback has Python's usual form, whatever `--tb` is. The cause is then found in the log as for
        # any cell, so a dead worker's error outranks the wrapper exception that reached the test.
        report = traceback.TracebackException.from_exception(first)
        user_frames = [
            frame for frame in report.stack if not {"_pytest", "pluggy"} & set(Path(frame.filename).parts)
        ]
        report.stack = traceback.StackSummary.from_list(user_frames or report.stack)
        raise Failed("".join(report.format()).rstrip())


def _fail_with(type: str, message: str, kind: str) -> NoReturn:
    raise Failed(f"{type}: {message}", {"type": type, "message": message, "kind": kind})


def _failure_signature(failure: BaseException | str) -> str:
    return signature(Cause(type=type(failure).__name__, message=str(failure), kind="bug"))


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"pytest expects it to fail: {report.wasxfail}".removesuffix(": ")
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
    return str(reason).removeprefix("Skipped: ")


def _normalize(name: str) -> str:
    path, colons, rest = name.partition("::")
    return os.path.relpath(path or ".") + colons + rest


def _contains(outer: str, name: str) -> bool:
    """Whether the test id `name` is `outer`, or lies inside that folder, file, class or test."""
    return outer in (".", name) or name.startswith((f"{outer}::", f"{outer}[", f"{outer}/"))
