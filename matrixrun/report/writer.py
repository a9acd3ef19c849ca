"""Writes a run's reports into its folder: at the end, and periodically during the run."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path

from matrixrun.core import events
from matrixrun.core.errors import RunError
from matrixrun.core.masking import Secrets
from matrixrun.report import markdown
from matrixrun.report.describe import JudgedCells, judge_all
from matrixrun.report.findings import collect_findings
from matrixrun.report.html import render as page
from matrixrun.report.junit.render import junit_name, render_junit
from matrixrun.report.results_json import render_results
from matrixrun.results.run import Run
from matrixrun.storage.run_folder import write_file

_MIN_INTERVAL_SECONDS = 0.5
_MAX_TIME_FRACTION = 0.02


def write_reports(run: Run, folder: Path, secrets: Secrets | None = None) -> None:
    """Write all reports, each atomically. If one fails, the others are written before its error is raised."""
    judged = judge_all(run)
    findings = functools.cache(lambda: collect_findings(run, judged))
    writers: tuple[Callable[[], None], ...] = (
        lambda: _write_junit(run, judged, folder),
        lambda: _write_results(run, judged, folder),
        lambda: write_file(folder / markdown.FILE, [markdown.render_summary(run, findings())]),
        lambda: write_file(
            folder / page.FILE, [page.render_page(run, judged, findings(), folder, secrets or Secrets())]
        ),
    )
    errors = []
    for write in writers:
        try:
            write()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _write_junit_and_results(run: Run, judged: JudgedCells, folder: Path) -> None:
    _write_junit(run, judged, folder)
    _write_results(run, judged, folder)


def _write_junit(run: Run, judged: JudgedCells, folder: Path) -> None:
    number = 0
    for number, document in enumerate(render_junit(run, judged, folder), 1):
        write_file(folder / junit_name(number), [document])
    # Delete extra JUnit files that an earlier write left.
    with contextlib.suppress(OSError):
        while True:
            number += 1
            (folder / junit_name(number)).unlink()


def _write_results(run: Run, judged: JudgedCells, folder: Path) -> None:
    write_file(folder / "results.json", render_results(run, judged))


class PeriodicWriter:
    """An event listener that keeps junit.xml and results.json current, in case the runner is killed.

    Only the first failed write raises RunError, so that the run can still clean up.
    """

    def __init__(self, run: Run, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._run = run
        self._folder = folder
        self._clock = clock
        self._stale = True
        self._failed = False
        self._next_write = clock()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.AttemptStarted | events.PhaseReached):
            return
        self._stale = True
        # Write now, because the first tick comes only after the cluster has started.
        if isinstance(event, events.CellPlanned | events.RunResumed):
            self.tick()

    def tick(self) -> None:
        """Rewrite the files if they are stale, spending at most a fiftieth of the run's time on it."""
        run = self._run
        if not self._stale or run.ended or len(run.records) < run.started.cells:
            return
        if (start := self._clock()) < self._next_write:
            return
        try:
            _write_junit_and_results(run, judge_all(run), self._folder)
            self._stale = False
        except RunError:
            if not self._failed:
                self._failed = True
                raise
        finally:
            self._next_write = start + max(
                _MIN_INTERVAL_SECONDS, (self._clock() - start) / _MAX_TIME_FRACTION
            )
