"""A plugin for plain pytest that writes each test's outcome to the file that OUTCOMES_FILE names.

It shares no code with the driver, since it is what the driver is compared with.
"""

import json
import os
from pathlib import Path
from typing import Any

import pytest

# Of the outcomes of a test's set-up, call, subtests and teardown, the first in this order counts.
_PRECEDENCE = ("failed", "xfailed", "xpassed", "skipped", "passed")


class _Outcomes:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._file = config, Path(os.environ["OUTCOMES_FILE"])
        self._found: dict[str, set[str]] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(report.nodeid, report.outcome)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        is_subtest = hasattr(report, "context")
        if report.failed:
            self._add(report.nodeid, "failed")
        elif not is_subtest and (report.skipped or (report.passed and report.when == "call")):
            expected = {"skipped": "xfailed", "passed": "xpassed"} if hasattr(report, "wasxfail") else {}
            self._add(report.nodeid, expected.get(report.outcome, report.outcome))

    def pytest_unconfigure(self) -> None:
        outcomes = {name: min(found, key=_PRECEDENCE.index) for name, found in self._found.items()}
        self._file.write_text(json.dumps(outcomes))

    def _add(self, node_id: str, outcome: str) -> None:
        self._found.setdefault(self._config.cwd_relative_nodeid(node_id), set()).add(outcome)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Outcomes(config))
