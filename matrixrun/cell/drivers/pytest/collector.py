"""The process that lists the tests for planning. Its arguments are a JSON request and pytest's arguments."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import pytest

from matrixrun.cell.drivers.pytest.marks import marks_of, needs_earlier_tests
from matrixrun.cell.drivers.pytest.names import file_of
from matrixrun.cell.drivers.pytest.session import (
    SessionPlugin,
    Wrapper,
    leave_cache_unchanged,
    move_junit_file,
)
from matrixrun.core.pytest_marks import Marks, merge_marks


class _Collector(SessionPlugin):
    def __init__(self) -> None:
        super().__init__()
        self.options |= {"cov_source": [], "verbose": -2}
        self.found: dict[str, list[dict[str, Any]]] = {"test": [], "file": []}  # By `pytest.per`.

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Wrapper:
        outcome = yield
        leave_cache_unchanged(session.config)
        move_junit_file(session.config, None)
        if not outcome.excinfo:
            self.listing.finish(session)
            self._divide_into_cells()
        # pytest ends with several garbage collections, which take seconds with torch imported.
        gc.freeze()

    def _divide_into_cells(self) -> None:
        listing = self.listing
        marks = {name: marks_of(items[0]) for name, items in listing.tests.items()}
        together = {file_of(name) for name, items in listing.tests.items() if needs_earlier_tests(items[0])}
        for per, found in self.found.items():
            cells: dict[str, list[Marks]] = {}  # The marks of each cell's tests.
            for name in (*listing.tests, *listing.uncollected):
                cell = file_of(name) if per == "file" or file_of(name) in together else name
                cells.setdefault(cell, []).append(marks.get(name, {}))
            for cell, tests in cells.items():
                planned = {**listing.describe(cell), "is_listed": cell not in listing.uncollected}
                found.append({"name": cell, "marks": merge_marks(tests), "planned": planned})


def _show_gpus_to_python_only(visible: Mapping[str, str]) -> None:
    """Set these variables in `os.environ`, and keep their values in the C library's copy as they are.

    torch and vLLM count GPUs by `os.environ` and NVML, so tests are parametrised as they are in the cell.
    CUDA reads the C library's copy, so it finds no GPU that it could take, whatever an import assigns.
    """
    fixed = {os.fsencode(name) for name in visible if name in os.environ}

    def unless_fixed(change: Callable[..., None]) -> Any:
        return lambda name, *value: None if os.fsencode(name) in fixed else change(name, *value)

    os.putenv, os.unsetenv = unless_fixed(os.putenv), unless_fixed(os.unsetenv)
    os.environ.update(visible)


def main() -> NoReturn:
    request = json.loads(sys.argv[1])
    _show_gpus_to_python_only(request["visible"])
    collector = _Collector()
    status = collector.main(["--collect-only", *sys.argv[2:]])
    Path(request["result"]).write_text(json.dumps(collector.found))
    atexit._run_exitfuncs()
    sys.stdout.flush()
    # An interpreter that exits would finalise torch for seconds, and wait for threads that a test file began.
    os._exit(status)
