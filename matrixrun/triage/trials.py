"""Runs modified copies of a suite's cells for `audit`, `shrink` and `bisect`, outside the history."""

import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TextIO

from matrixrun.cluster.local_machine import choose_device
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.errors import ExitCode
from matrixrun.core.settings import Settings
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.model_sizes import with_model_sizes
from matrixrun.results.run import Run
from matrixrun.runner.cluster_session import ClusterSession
from matrixrun.runner.execution import run_plan
from matrixrun.runner.planning import make_plan
from matrixrun.runner.request import RunRequest


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    """Runs trial cells, with sharding and coverage turned off, and by default `max_failures` and `leaks`."""

    cluster: ClusterSession
    settings: Settings
    suites: tuple[Suite, ...]
    arguments: tuple[str, ...]  # the start of the rerun command that the reports print

    def run(
        self,
        cells: Sequence[Cell],
        folder: Path,
        stream: TextIO | None = None,
        *,
        max_failures: int | None = None,
        leaks: Literal["report", "fail"] = "report",
    ) -> Run:
        cwd, nodes = self.cluster.cwd, self.cluster.nodes
        settings = dataclasses.replace(
            self.settings,
            device=choose_device(self.settings, nodes),
            reports=dataclasses.replace(self.settings.reports, dir=str(folder)),
            history=None,
            shard=None,
            coverage=None,
            max_failures=max_failures,
            leaks=leaks,
            unfit="skip",
        )
        matrix = with_model_sizes(Matrix(self.suites, tuple(cells), cwd=cwd), cwd, for_run=True)
        plan = make_plan(matrix, settings, nodes)
        return run_plan(plan, self.cluster, self.arguments, cwd, stream or io.StringIO()).run


def open_cluster(request: RunRequest) -> ClusterSession:
    return ClusterSession(request.settings, request.cwd, request.conf_dirs)


def signal_exit_code(run: Run) -> ExitCode | None:
    return run.exit_code if run.exit_code in (ExitCode.INTERRUPTED, ExitCode.TERMINATED) else None
