"""Writes a run's reports into its folder: at the end, and now and then while it runs."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from matrixrun.core import events
from matrixrun.core.errors import RunError
from matrixrun.core.masking import Secrets
from matrixrun.judge.run import Run
from matrixrun.report import summary
from matrixrun.report.account import Judged, judge_all
from matrixrun.report.findings import findings_of
from matrixrun.report.folder import write_file
from matrixrun.report.junit import junit_name, render_junit
from matrixrun.report.page import render as page
from matrixrun.report.results import render_results

_LEAST_PAUSE = 0.5
_SHARE_OF_TIME = 0.05


def write_reports(run: Run, folder: Path, secrets: Secrets | None = None) -> None:
    """Each file is replaced whole. One that cannot be raises RunError, and stays as it was."""
    judged = judge_all(run)
    _write_for_programs(run, judged, folder)
    findings = findings_of(run, judged)
    write_file(folder / summary.FILE, [summary.render_summary(run, findings)])
    write_file(folder / page.FILE, [page.render_page(run, judged, findings, folder, secrets or Secrets())])


def _write_for_programs(run: Run, judged: Judged, folder: Path) -> None:
    number = 0
    for number, document in enumerate(render_junit(run, judged, folder), 1):
        write_file(folder / junit_name(number), [document])
    # An earlier state of the run may have needed more files.
    with contextlib.suppress(OSError):
        while True:
            number += 1
            (folder / junit_name(number)).unlink()
    write_file(folder / "results.json", render_results(run, judged))


class Refresher:
    """A listener that keeps junit.xml and results.json recent, for when the runner is killed without warning.

    Only the first write that fails raises RunError, so that the run can then clean up undisturbed.
    """

    def __init__(self, run: Run, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._run = run
        self._folder = folder
        self._clock = clock
        self._stale = True
        self._failed = False
        self._due = clock()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.AttemptStarted | events.PhaseReached):
            return
        self._stale = True
        # The first tick may be far off, behind the start of a cluster.
        if isinstance(event, events.CellPlanned | events.RunResumed):
            self.tick()

    def tick(self) -> None:
        run = self._run
        if not self._stale or run.ended or len(run.records) < run.started.cells:
            return
        if (start := self._clock()) < self._due:
            return
        try:
            _write_for_programs(run, judge_all(run), self._folder)
            self._stale = False
        except RunError:
            if not self._failed:
                self._failed = True
                raise
        finally:
            self._due = start + max(_LEAST_PAUSE, (self._clock() - start) / _SHARE_OF_TIME)
