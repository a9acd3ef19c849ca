"""Audits rules: runs the cells that each covers with that rule lifted, all in one run."""

import dataclasses
import datetime
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from matrixrun.api.planning import known_ahead
from matrixrun.api.selection import Selection
from matrixrun.audit import audit_report
from matrixrun.audit.findings import Finding, Trial, finding_of
from matrixrun.audit.survey import Coverage, chooses_cells, coverage_of, identity, own_suites, with_suites
from matrixrun.audit.trials import Bench, exit_by_signal, venue_for
from matrixrun.core.cell import Cell
from matrixrun.core.errors import Exit
from matrixrun.core.machine import Facts
from matrixrun.core.rule import Rule
from matrixrun.execute.machine import device_of
from matrixrun.judge.run import day_of
from matrixrun.judge.standing import CHANGES_NOTHING, standing
from matrixrun.matrix.select import select
from matrixrun.report.folder import create_folder

# A race that strikes one try in four is missed by 6% of audits.
RACE_TRIES = 10
_TRIAL = re.compile(r",lifted=[^\s,=]+(?:,try=\d+)?\Z")


@dataclass(frozen=True)
class Audit:
    findings: Sequence[Finding]
    folder: Path
    exit_code: Exit


def audit(selection: Selection, stream: TextIO) -> Audit:
    if not chooses_cells(selection) and (names := own_suites(selection)):
        selection = with_suites(selection, names)
    today = day_of(time.time())
    with venue_for(selection) as venue:
        device = device_of(selection.settings, venue.nodes)
        # A verdict on a rule is about all its cells, so those that a filter leaves out count as untested.
        whole = dataclasses.replace(selection, only=(), cells=()).matrix(device)
        wanted = [_TRIAL.sub("", id) for id in selection.cells]
        picked = {cell.key for cell in select(whole, selection.only, wanted).cells}
        facts_of = known_ahead(selection.settings)
        covered = [
            (each, list(_trials(each, picked, facts_of, today, _tries(each.rule, selection))))
            for each in coverage_of([whole])
        ]
        trials = [trial for _, own in covered for trial in own if trial.lifted]
        settings = dataclasses.replace(selection.settings, device=device, repeat=1)
        bench = Bench(selection, settings, whole.suites, ("audit", *selection.arguments))
        with create_folder(settings.reports.dir, selection.cwd) as folder:
            cells = _cells_to_run(trials, whole.cells)
            run = bench.run(cells, venue, folder / "trials", stream if cells else None)
            findings = [finding_of(each.rule, own, run) for each, own in covered]
            audit_report.write(findings, run, folder)
    is_red = any(each.should_change for each in findings) or run.cut_short
    return Audit(findings, folder, exit_by_signal(run) or (Exit.RED if is_red else Exit.OK))


def _tries(rule: Rule, selection: Selection) -> int:
    is_asked = any(each.lstrip("+").startswith("repeat=") for each in selection.overrides)
    is_race = rule.action == "flaky" or not rule.strict
    return (
        selection.settings.repeat if is_asked or not is_race else max(selection.settings.repeat, RACE_TRIES)
    )


def _trials(
    coverage: Coverage, picked: set[str], facts_of: Callable[[Cell], Facts], today: datetime.date, tries: int
) -> Iterator[Trial]:
    for cell in coverage.cells:
        rule = next(each for each in cell.rules if identity(each) == identity(coverage.rule))
        # In its place goes a rule that only watches: it changes nothing, and spares the failure its retries.
        probe = dataclasses.replace(rule, action="xfail", strict=False, expires=None, set={})
        found = standing(probe, cell, facts_of(cell), today)
        if found.state == "dormant":
            yield Trial(cell, probe, idle=f"it is dormant: {found.why}")
        elif rule.action == "workaround" and not cell.patches.get(rule.name):
            yield Trial(cell, probe, idle=f"it {CHANGES_NOTHING}")
        elif cell.key not in picked:
            yield Trial(cell, probe)
        else:
            lifted = dataclasses.replace(
                cell,
                rules=(probe, *(each for each in cell.rules if each is not rule)),
                patches={name: patch for name, patch in cell.patches.items() if name != rule.name},
            )
            marks = [f",try={number}" for number in range(1, tries + 1)] if tries > 1 else [""]
            copies = [dataclasses.replace(lifted, id=f"{cell.id},lifted={rule.name}{m}") for m in marks]
            yield Trial(cell, probe, tuple(copies), has_control=rule.action == "workaround")


def _cells_to_run(trials: Sequence[Trial], matrix: Sequence[Cell]) -> list[Cell]:
    """With the cells that they are measured against, as they are: baselines, and workarounds in force."""
    by_key = {cell.key: cell for cell in matrix}
    needed = [trial.cell.key for trial in trials if trial.has_control] + [t.cell.baseline for t in trials]
    others: dict[str, Cell] = {}
    for key in needed:
        if key and key in by_key and key not in others:
            others[key] = by_key[key]
            needed.append(by_key[key].baseline)
    return [*others.values(), *(cell for trial in trials for cell in trial.lifted)]
