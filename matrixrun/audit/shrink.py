"""Shrinks a failure of an earlier run, and writes it up."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from matrixrun.api.again import selection_of
from matrixrun.audit.moves import Variations
from matrixrun.audit.search import Search
from matrixrun.audit.trials import Bench, exit_by_signal, venue_for
from matrixrun.audit.upstream import write_report
from matrixrun.core.errors import ConfigError, Exit
from matrixrun.execute.machine import device_of
from matrixrun.judge.explain import failure_groups
from matrixrun.judge.run import CellRecord, Run
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.select import select
from matrixrun.report.folder import create_folder, open_folder
from matrixrun.report.journal import read_run
from matrixrun.report.lines import near
from matrixrun.report.text import shorten


def shrink(path: str | Path, overrides: Sequence[str], id: str | None, tell: Callable[[str], None]) -> Exit:
    with open_folder(path) as home:
        earlier = read_run(home)
    if (record := _pick(earlier, id)) is None:
        tell(f"No cell of {path} failed with a cause, so there is nothing to shrink.")
        return Exit.NOTHING_RAN
    failure = earlier.judgement(record)
    assert failure.cause and failure.attempt
    selection = dataclasses.replace(selection_of(earlier, overrides, str(path)), cells=[record.cell.key])
    with venue_for(selection) as venue:
        settings = dataclasses.replace(selection.settings, device=device_of(selection.settings, venue.nodes))
        matrix = selection.matrix(device_of(settings, venue.nodes))
        cells = {cell.key: cell for cell in matrix.cells}
        cell = cells[record.cell.key]
        is_mismatch = record.comparison is not None and record.comparison.cause == failure.cause
        pair = [cell, cells[cell.baseline]] if is_mismatch and cell.baseline in cells else [cell]
        variations = [Variations(selection.request, each, failure.attempt.workarounds) for each in pair]
        bench = Bench(selection, settings, matrix.suites, selection.arguments)
        asked = settings.reports.dir if any("reports.dir=" in each for each in overrides) else None
        with create_folder(asked or str(_unused(home)), selection.cwd) as folder:
            tell(f"Shrinking {cell.id}\n  cause: {shorten(str(failure.cause), 300)}")
            steps = (folder / f"step-{number}" for number in itertools.count(1))
            search = Search(variations, failure.cause, lambda c: bench.run(c, venue, next(steps), None), tell)
            shrunk = search.smallest()
            if shrunk:
                tell(f"\n{write_report(shrunk, folder)}\nFiles: {near(folder)}")
            elif not search.stopped:
                tell(f"It does not fail that way now; see {near(folder)}. If it is a race, add repeat=10.")
    return (search.stopped and exit_by_signal(search.stopped)) or (
        Exit.OK if shrunk and shrunk.finished else Exit.RED
    )


def _pick(run: Run, id: str | None) -> CellRecord | None:
    """Unless told which, a cell of the commonest failure, or else one that failed as a rule expects."""
    if id is None:
        red = (group.records[0] for group in failure_groups(run) if group.draft)
        known = (each for each in run.records.values() if run.judgement(each).verdict == "xfailed")
        return next(itertools.chain(red, known), None)
    matrix = Matrix(run.started.suites, tuple(record.cell for record in run.records.values()))
    named = select(matrix, (), [id]).cells
    baselines = {cell.baseline for cell in named}
    records = [run.records[cell.key] for cell in named if cell.key not in baselines]
    for record in records:
        if run.judgement(record).verdict in ("failed", "timeout", "xfailed"):
            return record
    problem = (
        f"its verdict is {run.judgement(records[0]).verdict}, so there is no failure of its own to shrink"
    )
    raise ConfigError(f"--cell {id}", problem)


def _unused(home: Path) -> Path:
    return next(path for number in itertools.count(1) if not (path := home / f"shrink-{number}").exists())
