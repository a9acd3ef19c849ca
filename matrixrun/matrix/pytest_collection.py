"""Asks pytest which tests a cell stands for. They become the axis `pytest.test`."""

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
from matrixrun.core.errors import ConfigError
from matrixrun.matrix.grid import AxisValue
from matrixrun.matrix.ids import format_term

AXIS = "pytest.test"
_COLLECT = (
    "import sys; from matrixrun.cell.drivers.pytest.driver import collect; sys.exit(collect(*sys.argv[1:]))"
)
# Tests were found, or some files could not be read.
_USABLE = (0, 1, 2, 5)
_LAST_LINES = 15


class Collection:
    """Collects once for all cells that agree on what can change the answer."""

    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd
        self._found: dict[str, list[str]] = {}

    def steps(self, config: Config, where: str) -> list[AxisValue]:
        own, environment = config["pytest"], config["environment"]
        key = digest([own["tests"], own["args"], config["env"], environment["python"], environment["paths"]])
        if key not in self._found:
            self._found[key] = self._collect(config, where)
        names = self._found[key]
        if own["per"] == "file":
            names = list(dict.fromkeys(name.partition("::")[0] for name in names))
        return [_step(name, where) for name in names]

    def _collect(self, config: Config, where: str) -> list[str]:
        arguments = [*config["pytest"]["tests"], *config["pytest"]["args"]]
        with tempfile.TemporaryDirectory(prefix="matrixrun-") as work:
            answer, log = Path(work, "tests.json"), Path(work, "log")
            status = self._run(config, [str(answer), *arguments], log, where)
            found = json.loads(answer.read_text()) if answer.exists() else {"tests": [], "unread": []}
            said = log.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:]
        names = list(dict.fromkeys([*found["tests"], *found["unread"]]))
        if status in _USABLE and names:
            return names
        problem = "finds no tests" if status in (0, 5) else f"cannot list the tests (status {status})"
        raise ConfigError(where, f"`{' '.join(['pytest', *arguments])}` {problem}", "\n  ".join(said) or None)

    def _run(self, config: Config, arguments: list[str], log: Path, where: str) -> int:
        """With a cell's variables, since importing a test file may already start Ray or an engine."""
        from matrixrun.cell import processes
        from matrixrun.node import env_vars
        from matrixrun.node.messages import NodeSetup

        environment, limit = config["environment"], config["timeout"]["total"] or None
        stated = environment["python"] and os.path.expanduser(environment["python"])  # noqa: PTH111
        python = (stated and shutil.which(self._cwd / stated if "/" in stated else stated)) or sys.executable
        work, cwd = str(log.parent), str(self._cwd)
        setup = NodeSetup(work=work, cwd=cwd, environ=os.environ, causes={}, log_cap=0)
        env_vars.install_site(work)
        paths = [str(self._cwd / Path(path).expanduser()) for path in environment["paths"] or ()]
        env = {
            **env_vars.base_variables(setup, str(python)),
            **config["env"],
            "PYTHONPATH": env_vars.python_path(setup, paths, config["env"]),
        }
        with log.open("wb") as output:
            process = subprocess.Popen(
                [python, "-c", _COLLECT, *arguments],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            raise ConfigError(
                where, f"pytest took more than {limit:g} s (timeout.total) to list the tests"
            ) from None
        finally:
            processes.kill_group(process)


def _step(name: str, where: str) -> AxisValue:
    """Not read as a suite's value is, since a test's parameters may hold `${`."""
    assignment = Assignment(AXIS, tuple(AXIS.split(".")), name, SourceValue(name, where))
    return AxisValue(AXIS, name, format_term(AXIS, name), Layer(values=(assignment,)))
