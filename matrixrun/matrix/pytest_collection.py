"""Runs pytest's collection for a cell. The tests become the values of the axis `pytest.test`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrixrun.cell.drivers.pytest.names import contains, relative_to, targets
from matrixrun.config.layer import Assignment, Layer
from matrixrun.config.source_value import SourceValue
from matrixrun.core.accelerators import accelerator, parse_ids, visibility_variables
from matrixrun.core.cell import Config, digest
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.pytest_marks import MARKS, Marks, merge_marks
from matrixrun.core.pytest_result import PLANNED
from matrixrun.core.settings import Device
from matrixrun.matrix.grid import AxisValue
from matrixrun.matrix.ids import format_term

AXIS = "pytest.test"
_COLLECT_SCRIPT = "from matrixrun.cell.drivers.pytest.collector import main; main()"
_OK, _TESTS_FAILED, _INTERRUPTED, _NO_TESTS = 0, 1, 2, 5
# After these exit codes pytest's list of tests is usable, even if some files failed to import.
_USABLE_EXIT_CODES = (_OK, _TESTS_FAILED, _INTERRUPTED, _NO_TESTS)
_LOG_TAIL_LINES = 15
_NO_GPU = re.compile(r"No CUDA GPUs are available|no CUDA-capable device|ErrorNoDevice|ERROR_NO_DEVICE")


@dataclass(frozen=True)
class CollectedTest:
    """A test, file or folder that becomes one cell."""

    name: str
    marks: Marks
    planned: Mapping[str, Any]  # What the cell needs to find the same tests in another process.


@dataclass(frozen=True)
class _Collection:
    status: int
    found: Mapping[str, Sequence[Mapping[str, Any]]]  # The fields of each `CollectedTest`, by `pytest.per`.
    log: str

    @property
    def needs_gpu(self) -> bool:
        """Whether pytest could not even start, because a conftest.py starts CUDA."""
        return (
            not self.found.get("test")
            and self.status not in (_OK, _NO_TESTS)
            and bool(_NO_GPU.search(self.log))
        )


class PytestCollector:
    """Caches collected tests by the keys that can affect them, so that pytest runs once for many cells."""

    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd
        self._collections: dict[str, _Collection] = {}

    def axis_values(self, config: Config, where: str) -> list[AxisValue]:
        """Return the values of the axis for a cell. `where` is the config's location, for errors."""
        return [_axis_value(test, where) for test in self._collect(CellConfig(config), where)]

    def marks_layer(self, config: Config, where: str) -> Layer:
        """Return the layer that gives its marks to a cell that names its own test, file or folder."""
        view = CellConfig(config)
        named = relative_to(self._cwd, view.pytest.test or ".")
        listing = view.with_value("pytest.tests", targets(view.pytest)).with_value("pytest.per", "test")
        listed = self._collect(listing, where)
        tests = [test for test in listed if contains(named, test.name) or contains(test.name, named)]
        marks = merge_marks([test.marks for test in tests])
        return Layer(values=(Assignment(MARKS, tuple(MARKS.split(".")), marks, SourceValue(named, where)),))

    def _collect(self, config: CellConfig, where: str) -> list[CollectedTest]:
        pytest, gpus = config.pytest, config.resources.gpus or 0
        # On another node the project is in another folder.
        tests = [
            relative_to(self._cwd, name) if Path(name).is_relative_to(self._cwd) else name
            for name in pytest.tests
        ]
        arguments = [*tests, *pytest.args]
        collection = self._run_once(config, arguments, gpus, where)
        if gpus and collection.needs_gpu:
            collection = self._run_once(config, arguments, 0, where)
        found = collection.found.get(pytest.per)
        if gpus and collection.needs_gpu:
            found = [{"name": ".", "marks": {}, "planned": {"is_listed": False}}]
        elif not found or collection.status not in _USABLE_EXIT_CODES:
            is_empty, command = collection.status in (_OK, _NO_TESTS), " ".join(["pytest", *arguments])
            problem = "finds no tests" if is_empty else f"cannot list the tests (status {collection.status})"
            log_tail = collection.log.strip().splitlines()[-_LOG_TAIL_LINES:]
            raise ConfigError(where, f"`{command}` {problem}", "\n  ".join(log_tail) or None)
        common = {"tests": tests, "cells": len(found), "hash_seed": _hash_seed(config)}
        return [CollectedTest(test["name"], test["marks"], {**common, **test["planned"]}) for test in found]

    def _run_once(self, config: CellConfig, arguments: list[str], gpus: int, where: str) -> _Collection:
        environment = [config.env, config.environment.python, config.environment.paths]
        key = digest([arguments, gpus, accelerator(config.device).name, environment])
        if key not in self._collections:
            with tempfile.TemporaryDirectory(prefix="matrixrun-") as work:
                result, log = Path(work, "tests.json"), Path(work, "log")
                request = json.dumps({"result": str(result), "visible": _visible_gpus(config.device, gpus)})
                status = self._run_pytest(config, [request, *arguments], log, where)
                found = json.loads(result.read_text()) if result.exists() else {}
                self._collections[key] = _Collection(status, found, log.read_text(errors="replace"))
        return self._collections[key]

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
            # With this, torch checks for a GPU without initialising CUDA, as it does in a fork server.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            **config.env,
            "PYTHONHASHSEED": _hash_seed(config),
            **visibility_variables(config.device, ()),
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


def _visible_gpus(device: Device, count: int) -> dict[str, str]:
    """Return the variables that let test files count as many GPUs as their cells get."""
    ids = parse_ids(os.environ.get(accelerator(device).variable)) or [str(number) for number in range(count)]
    return visibility_variables(device, ids[:count])


def _hash_seed(config: CellConfig) -> str:
    """Return one seed for planning and for every cell, so that a set has the same order in all of them."""
    seed = config.env.get("PYTHONHASHSEED") or os.environ.get("PYTHONHASHSEED", "")
    return seed if seed.isdigit() else "0"


def _axis_value(test: CollectedTest, where: str) -> AxisValue:
    """Build the value without resolving interpolations, since a test's parameters may contain `${`."""
    node = SourceValue(test.name, where)
    assignments = tuple(
        Assignment(f"pytest.{key}", ("pytest", key), value, node)
        for key, value in (("test", test.name), ("marks", test.marks), (PLANNED, test.planned))
    )
    return AxisValue(AXIS, test.name, format_term(AXIS, test.name), Layer(values=assignments))
