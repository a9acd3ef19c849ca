"""Shrinks a failure from an earlier run, and writes a bug report for it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from matrixrun.cluster.local_machine import choose_device
from matrixrun.config.overrides import override_key
from matrixrun.core.errors import ConfigError, ExitCode
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.filters import pick
from matrixrun.report.terminal.lines import relative_to_cwd
from matrixrun.report.text import shorten
from matrixrun.results.failures.groups import failure_groups
from matrixrun.results.run import CellRecord, Run
from matrixrun.runner.resume import request_from_run
from matrixrun.storage.journal import read_run
from matrixrun.storage.run_folder import create_folder, open_folder
from matrixrun.triage.shrink.bug_report import write_report
from matrixrun.triage.shrink.reductions import CellReducer
from matrixrun.triage.shrink.shrinker import Shrinker
from matrixrun.triage.trials import TrialRunner, open_cluster, signal_exit_code


def shrink(path: str, overrides: Sequence[str], cell_id: str | None, log: Callable[[str], None]) -> ExitCode:
    """Shrink one failed cell of the run in the folder `path`."""
    with open_folder(path) as run_folder:
        earlier = read_run(run_folder)
    if (record := _pick_cell(earlier, cell_id)) is None:
        log(f"No cell of {path} failed with a cause, so there is nothing to shrink.")
        return ExitCode.NOTHING_RAN
    failure = earlier.judgement(record)
    cause, attempt = failure.cause, failure.attempt
    assert cause and attempt
    request = dataclasses.replace(request_from_run(earlier, overrides, path), cells=[record.cell.key])
    with open_cluster(request) as cluster:
        settings = request.settings
        matrix = request.matrix(choose_device(settings, cluster.nodes))
        cells = {cell.key: cell for cell in matrix.cells}
        cell = cells[record.cell.key]
        is_mismatch = any(comparison.cause == cause for comparison in record.comparisons.values())
        pair = [cell, cells[cell.baseline]] if is_mismatch and cell.baseline in cells else [cell]
        reducers = [CellReducer(request.loaded, side, attempt.workarounds) for side in pair]
        runner = TrialRunner(cluster, settings, matrix.suites, request.arguments)
        reports_dir = settings.reports.dir if "reports.dir" in map(override_key, overrides) else None
        with create_folder(reports_dir or str(_next_shrink_folder(run_folder)), request.cwd) as folder:
            log(f"Shrinking {cell.id}\n  cause: {shorten(str(cause), 300)}")
            steps = (folder / f"step-{number}" for number in itertools.count(1))
            shrinker = Shrinker(reducers, cause, lambda cells: runner.run(cells, next(steps)), log)
            result = shrinker.shrink()
            files = relative_to_cwd(folder)
            if result:
                log(f"\n{write_report(result, folder, request.cwd)}\nFiles: {files}")
            elif not shrinker.stopped:
                log(f"The failure did not reproduce; see {files}. If it is a race, add repeat=10.")
    if shrinker.stopped:
        return signal_exit_code(shrinker.stopped) or ExitCode.RED
    return ExitCode.OK if result else ExitCode.RED


def _pick_cell(run: Run, cell_id: str | None) -> CellRecord | None:
    """Return the named cell. By default, pick one with the most common failure, or else an xfailed one."""
    if cell_id is None:
        failed = (group.records[0] for group in failure_groups(run) if group.draft)
        judged = ((record, run.judgement(record)) for record in run.records.values())
        xfailed = (
            record for record, judgement in judged if judgement.verdict == "xfailed" and judgement.cause
        )
        return next(itertools.chain(failed, xfailed), None)
    matrix = Matrix(run.started.suites, tuple(record.cell for record in run.records.values()))
    records = [run.records[cell.key] for cell in pick(matrix, (), [cell_id])]
    for record in records:
        judgement = run.judgement(record)
        if judgement.verdict in ("failed", "timeout", "xfailed") and judgement.cause:
            return record
    verdict = run.judgement(records[0]).verdict
    raise ConfigError(f"--cell {cell_id}", f"its verdict is {verdict}, so there is no failure to shrink")


def _next_shrink_folder(run_folder: Path) -> Path:
    paths = (run_folder / f"shrink-{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
