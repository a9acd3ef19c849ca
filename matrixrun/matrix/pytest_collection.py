"""Runs pytest's collection for a cell. The tests become the values of the axis `pytest.test`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from matrixrun.config.layer import Assignment, Layer
from matrixrun.config.source_value import SourceValue
from matrixrun.core.cell import Config, digest
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.matrix.grid import AxisValue
from matrixrun.matrix.ids import format_term

AXIS = "pytest.test"
_COLLECT_SCRIPT = (
    "import sys; from matrixrun.cell.drivers.pytest.driver import collect; sys.exit(collect(*sys.argv[1:]))"
)
_OK, _TESTS_FAILED, _INTERRUPTED, _NO_TESTS = 0, 1, 2, 5
# After these exit codes pytest's list of tests is usable, even if some files failed to import.
_USABLE_EXIT_CODES = (_OK, _TESTS_FAILED, _INTERRUPTED, _NO_TESTS)
_LOG_TAIL_LINES = 15


class PytestCollector:
    """Caches collected tests by the keys that can affect them, so that pytest runs once for many cells."""

    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd
        self._tests: dict[str, list[str]] = {}

    def axis_values(self, config: Config, where: str) -> list[AxisValue]:
        """Return the values of the axis for a cell. `where` is the config's location, for errors."""
        view = CellConfig(config)
        pytest, environment = view.pytest, view.environment
        key = digest([pytest.tests, pytest.args, view.env, environment.python, environment.paths])
        if key not in self._tests:
            self._tests[key] = self._collect(view, where)
        names = self._tests[key]
        if pytest.per == "file":
            names = list(dict.fromkeys(name.partition("::")[0] for name in names))
        return [_axis_value(name, where) for name in names]

    def _collect(self, config: CellConfig, where: str) -> list[str]:
        arguments = [*config.pytest.tests, *config.pytest.args]
        with tempfile.TemporaryDirectory(prefix="matrixrun-") as work:
            listing, log = Path(work, "tests.json"), Path(work, "log")
            status = self._run_pytest(config, [str(listing), *arguments], log, where)
            found = json.loads(listing.read_text()) if listing.exists() else {"tests": [], "uncollected": []}
            log_tail = log.read_text(errors="replace").strip().splitlines()[-_LOG_TAIL_LINES:]
        names = list(dict.fromkeys([*found["tests"], *found["uncollected"]]))
        if status in _USABLE_EXIT_CODES and names:
            return names
        is_empty, command = status in (_OK, _NO_TESTS), " ".join(["pytest", *arguments])
        problem = "finds no tests" if is_empty else f"cannot list the tests (status {status})"
        raise ConfigError(where, f"`{command}` {problem}", "\n  ".join(log_tail) or None)

    def _run_pytest(self, config: CellConfig, arguments: list[str], log: Path, where: str) -> int:
        """Run the collection with a cell's variables, since importing a test file may start Ray."""
        from matrixrun.cell import processes
        from matrixrun.node import env_vars
        from matrixrun.node.messages import NodeSetup

        environment, timeout = config.environment, config.timeout.total or None
        python = sys.executable
        if environment.python:
            name = os.path.expanduser(environment.python)  # noqa: PTH111
            python = str(shutil.which(self._cwd / name if "/" in name else name) or python)
        work, cwd = str(log.parent), str(self._cwd)
        setup = NodeSetup(work=work, cwd=cwd, environ=os.environ, causes={}, log_cap=0)
        env_vars.install_site(work)
        paths = [str(self._cwd / Path(path).expanduser()) for path in environment.paths or ()]
        env = {
            **env_vars.base_variables(setup, python),
            **config.env,
            "PYTHONPATH": env_vars.python_path(setup, paths, config.env),
        }
        with log.open("wb") as output:
            process = subprocess.Popen(
                [python, "-c", _COLLECT_SCRIPT, *arguments],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise ConfigError(
                where, f"pytest took more than {timeout:g} s (timeout.total) to list the tests"
            ) from None
        finally:
            processes.kill_group(process)


def _axis_value(name: str, where: str) -> AxisValue:
    """Build the value without resolving interpolations, since a test's parameters may contain `${`."""
    assignment = Assignment(AXIS, tuple(AXIS.split(".")), name, SourceValue(name, where))
    return AxisValue(AXIS, name, format_term(AXIS, name), Layer(values=(assignment,)))
