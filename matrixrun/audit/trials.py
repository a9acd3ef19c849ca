"""Runs cells that are made from a suite's, to learn something. No history hears of them."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from matrixrun.api.planning import make_plan
from matrixrun.api.running import run_plan
from matrixrun.api.selection import Selection
from matrixrun.api.venue import Venue
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.errors import Exit
from matrixrun.core.settings import Settings
from matrixrun.judge.run import Run
from matrixrun.matrix.expand import Matrix


@dataclasses.dataclass(frozen=True)
class Bench:
    """`arguments` start the command that the reports of its runs give for running a cell again."""

    selection: Selection
    settings: Settings
    suites: tuple[Suite, ...]
    arguments: tuple[str, ...]

    def run(self, cells: Sequence[Cell], venue: Venue, folder: Path, stream: TextIO | None) -> Run:
        settings = dataclasses.replace(
            self.settings,
            reports=dataclasses.replace(self.settings.reports, dir=str(folder)),
            history=None,
            shard=None,
            coverage=None,
            max_failures=None,
            leaks="report",
            unfit="skip",
        )
        plan = make_plan(Matrix(self.suites, tuple(cells)), settings, venue.nodes)
        with contextlib.ExitStack() as stack:
            stream = stream or stack.enter_context(Path(os.devnull).open("w"))
            return run_plan(plan, venue, self.arguments, self.selection.cwd, stream).run


def venue_for(selection: Selection) -> Venue:
    return Venue(selection.settings, selection.cwd, selection.conf_dirs)


def exit_by_signal(run: Run) -> Exit | None:
    return run.exit_code if run.exit_code in (Exit.INTERRUPTED, Exit.TERMINATED) else None
