"""Audits rules: runs the cells that each rule covers with that rule lifted (turned off), all in one run."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from matrixrun.cluster.local_machine import choose_device
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ExitCode
from matrixrun.core.machine import Facts
from matrixrun.core.rule import Rule
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.filters import select, with_baselines
from matrixrun.results.rule_status import NO_EFFECT_MESSAGE, rule_status
from matrixrun.results.run import date_from_timestamp
from matrixrun.runner.planning import facts_before_run
from matrixrun.runner.request import RunRequest
from matrixrun.storage.run_folder import create_folder
from matrixrun.triage.known_issues.audit_report import write_reports
from matrixrun.triage.known_issues.findings import AuditFinding, RuleTrial, evaluate_rule
from matrixrun.triage.known_issues.inventory import (
    RuleCoverage,
    rule_coverage,
    rule_key,
    select_project_suites,
)
from matrixrun.triage.trials import TrialRunner, open_cluster, signal_exit_code

# With 10 tries, 6% of audits miss a race that fails one try in four.
RACE_TRIES = 10
_TRIAL_SUFFIX = re.compile(r",lifted=[^\s,=]+(?:,try=\d+)?\Z")


@dataclass(frozen=True)
class AuditResult:
    findings: Sequence[AuditFinding]
    folder: Path
    exit_code: ExitCode


def audit(request: RunRequest, stream: TextIO) -> AuditResult:
    """Run the audit, and write its reports to a new run folder."""
    request = select_project_suites(request)
    with open_cluster(request) as cluster:
        device = choose_device(request.settings, cluster.nodes)
        # A finding is about all of a rule's cells, so the cells that a filter excludes count as untested.
        matrix = replace(request, only=(), cells=()).matrix(device)
        wanted = [_TRIAL_SUFFIX.sub("", id) for id in request.cells]
        selected = {cell.key for cell in select(matrix, request.only, wanted).cells}
        get_facts = facts_before_run(request.settings, request.cwd)
        covered = [
            (coverage.rule, list(_make_trials(coverage, selected, request, get_facts)))
            for coverage in rule_coverage([matrix])
        ]
        trials = [trial for _, rule_trials in covered for trial in rule_trials if trial.lifted]
        settings = replace(request.settings, repeat=1)
        runner = TrialRunner(cluster, settings, matrix.suites, ("audit", *request.arguments))
        with create_folder(settings.reports.dir, request.cwd) as folder:
            cells = _cells_to_run(trials, matrix)
            run = runner.run(cells, folder / "trials", stream if cells else None)
            findings = [evaluate_rule(rule, rule_trials, run) for rule, rule_trials in covered]
            write_reports(findings, run, folder)
    is_red = any(finding.should_change for finding in findings) or run.cut_short
    return AuditResult(findings, folder, signal_exit_code(run) or (ExitCode.RED if is_red else ExitCode.OK))


def _try_count(rule: Rule, request: RunRequest) -> int:
    """Return how often to run each cell. A race gets more tries, unless the user set `repeat`."""
    repeat = request.settings.repeat
    is_explicit = any(override.lstrip("+").startswith("repeat=") for override in request.overrides)
    is_race = rule.action == "flaky" or not rule.strict
    return max(repeat, RACE_TRIES) if is_race and not is_explicit else repeat


def _make_trials(
    coverage: RuleCoverage, selected: set[str], request: RunRequest, get_facts: Callable[[Cell], Facts]
) -> Iterator[RuleTrial]:
    tries, today = _try_count(coverage.rule, request), date_from_timestamp(time.time())
    for cell in coverage.cells:
        rule = next(other for other in cell.rules if rule_key(other) == rule_key(coverage.rule))
        # The probe replaces the rule. It changes no config, and stops retries of the expected failure.
        probe = replace(rule, action="xfail", strict=False, expires=None, set={})
        status = rule_status(probe, cell, get_facts(cell), today)
        if status.state == "dormant":
            yield RuleTrial(cell, probe, inactive_reason=f"it is dormant: {status.why}")
        elif rule.action == "workaround" and not cell.patches.get(rule.name):
            yield RuleTrial(cell, probe, inactive_reason=f"it {NO_EFFECT_MESSAGE}")
        elif cell.key not in selected:
            yield RuleTrial(cell, probe)
        else:
            lifted = replace(
                cell,
                rules=(probe, *(other for other in cell.rules if other is not rule)),
                patches={name: patch for name, patch in cell.patches.items() if name != rule.name},
            )
            suffixes = [f",try={number}" for number in range(1, tries + 1)] if tries > 1 else [""]
            copies = [replace(lifted, id=f"{cell.id},lifted={rule.name}{end}") for end in suffixes]
            yield RuleTrial(cell, probe, tuple(copies), has_control=rule.action == "workaround")


def _cells_to_run(trials: Sequence[RuleTrial], matrix: Matrix) -> list[Cell]:
    """Return the lifted cells, and the unchanged cells they are compared with: baselines and controls."""
    controls = {trial.cell.key for trial in trials if trial.has_control}
    baselines = {key for trial in trials for key in trial.cell.baselines}
    unchanged = with_baselines(matrix.subset(controls | baselines).cells, matrix)
    return [*matrix.subset(unchanged).cells, *(cell for trial in trials for cell in trial.lifted)]
