"""Adds up pytest-cov's data over the cells of a node, since a threshold is meant for the whole suite."""

import fcntl
import os
import shutil
from pathlib import Path
from typing import Any

import pytest

from matrixrun.cell import channel
from matrixrun.cell.channel import PytestError
from matrixrun.cell.driver import resolve
from matrixrun.cell.drivers.pytest.recorder import plain_error
from matrixrun.cell.drivers.pytest.session import Wrapper
from matrixrun.core.cell import digest


class SharedCoverage:
    """A plugin that lets only the cell that completes the suite report coverage and apply the threshold."""

    def __init__(self, suite: object) -> None:
        self._folder = Path(os.environ.get("MATRIXRUN_SHARED", "."), f"coverage-{digest(suite)}")
        self._plugin: Any = None
        self._project_file = Path()
        self._cell, self._cell_count = "", 0
        self._is_complete = False

    def begin(self, cell: str, cell_count: int) -> None:
        """`cell_count` is the number of cells in the whole suite, or 0 if that is unknown."""
        self._cell, self._cell_count = cell, cell_count

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Wrapper:
        options = early_config.known_args_namespace
        if getattr(options, "cov_source", None) and not options.no_cov:
            settings = resolve("coverage:Coverage")(config_file=options.cov_config)
            self._project_file = Path(str(settings.get_option("run:data_file"))).absolute()
            (self._folder / "cells").mkdir(parents=True, exist_ok=True)
            os.environ["COVERAGE_FILE"], options.cov_append = str(self._folder / "data"), True
        yield
        plugin = early_config.pluginmanager.get_plugin("_cov")
        self._plugin = plugin if plugin and plugin.cov_controller else None

    # This wrapper ends before pytest-cov's, which then combines the data and reports.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Wrapper:
        yield
        if not self._plugin:
            return
        # The lock lasts until the process exits.
        fcntl.lockf(os.open(self._folder / "lock", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)
        if self._cell:
            (self._folder / "cells" / digest(self._cell)).touch()
        self._is_complete = 0 < self._cell_count <= len(list((self._folder / "cells").iterdir()))
        options = self._plugin.options
        if not self._is_complete:
            if options.cov_fail_under:
                channel.note("The coverage threshold is applied only once all tests have run on one node.")
            options.cov_fail_under, options.cov_report = None, {}

    def pytest_sessionfinish(self) -> None:
        if self._plugin and self._cell and (self._folder / "data").exists():
            self._project_file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._folder / "data", self._project_file)

    def errors(self) -> list[PytestError]:
        if not self._is_complete or self._plugin.cov_total is None:
            return []
        should_fail_under = resolve("coverage.results:should_fail_under")
        total, options = self._plugin.cov_total, self._plugin.options
        if not should_fail_under(total, options.cov_fail_under or 0, options.cov_precision):
            return []
        message = f"all tests together cover {total:.2f}%, and {options.cov_fail_under:g}% is required"
        return [plain_error("CoverageFailure", message, "assertion")]
