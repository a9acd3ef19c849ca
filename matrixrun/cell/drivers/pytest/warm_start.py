"""Collects a suite once in a fork server, and continues that session in each attempt."""

import sys

import pytest

from matrixrun.cell import channel, fork_point
from matrixrun.cell.drivers.pytest.fork_hazards import ForkHazards
from matrixrun.cell.drivers.pytest.import_state import ImportState
from matrixrun.cell.drivers.pytest.runner import Runner
from matrixrun.cell.drivers.pytest.session import move_junit_file
from matrixrun.cell.drivers.pytest.temp_paths import TempPaths
from matrixrun.cell.drivers.vllm import patches, preloading
from matrixrun.core.config import CellConfig


class WarmRunner(Runner):
    """`run_session` returns only in attempts. In the fork server it serves them, or raises `CannotFork`."""

    def __init__(self, config: CellConfig) -> None:
        super().__init__(config)
        self._temp_paths = TempPaths()
        self._hazards = ForkHazards(config.env, self._temp_paths)
        self._state = ImportState()
        self._cold_reason: str | None = "pytest ended before it had collected the tests"

    def run_session(self) -> None:
        super().run_session()
        if self._cold_reason:
            raise fork_point.CannotFork(self._cold_reason)

    def on_collected(self, session: pytest.Session) -> None:
        try:
            self._hazards.check(session)
            if "vllm.entrypoints.llm" in sys.modules:
                preloading.preload_vllm(forks_cpu_workers=False)
            self._state.save()
            fork_point.reach()
        except fork_point.CannotFork as error:
            # The session ends as usual, so that the project's hooks stop what they have started.
            self._cold_reason = str(error)
            session.items.clear()
            move_junit_file(session.config, None)
            return
        self._cold_reason = None
        channel.pin_path()
        self.config = CellConfig(channel.read_config())
        self._state.restore()
        self._temp_paths.move_to_attempt()
        patches.use_attempt_temp_folder()
        super().on_collected(session)
