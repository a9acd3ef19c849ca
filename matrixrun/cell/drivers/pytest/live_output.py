"""Sends a test's output to the log as it is written, while the test sees what pytest's capture would show."""

import contextlib
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import pytest

from matrixrun.cell.channel import TEST_MARKER


class LiveOutput:
    """A plugin that is created in the attempt's own process."""

    def __init__(self, config: pytest.Config, names: Mapping[str, str], *, would_capture: bool) -> None:
        self._names = names  # By pytest's own id.
        # A copy of the descriptor reaches the log even while `capfd` captures the test's output.
        self._log = os.dup(sys.__stderr__.fileno() if sys.__stderr__ else 2)
        if would_capture:
            _refuse_input()
        # `log_cli` would do this too, but it also makes pytest verbose, which changes failures' messages.
        plugin = config.pluginmanager.get_plugin("logging-plugin")
        if plugin and not isinstance(plugin.log_cli_handler, logging.StreamHandler):
            self._formatter = plugin.formatter
            plugin.report_handler.addFilter(self._echo)
            config.option.showcapture = "no"

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if len(self._names) > 1:
            self._write(f"\n{TEST_MARKER}{self._names.get(nodeid, nodeid)}")

    def pytest_runtest_logfinish(self) -> None:
        self._write(f"\n{TEST_MARKER}".rstrip())

    def _echo(self, record: logging.LogRecord) -> bool:
        # pytest's handler formats the record next, and fails the test for a bad one.
        with contextlib.suppress(Exception):
            self._write(self._formatter.format(record))
        return True

    def _write(self, line: str) -> None:
        os.write(self._log, f"{line}\n".encode(errors="replace"))


def _refuse_input() -> None:
    """Fail a test that reads an input into which nobody can type, as pytest's capture does."""
    from _pytest.capture import DontReadFromInput

    if os.path.samestat(os.fstat(0), Path(os.devnull).stat()):
        sys.stdin = DontReadFromInput()
