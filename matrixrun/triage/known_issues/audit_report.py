"""Renders an audit's findings as text, as JSON, and as JUnit with one test case for each rule."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matrixrun.core.plural import plural
from matrixrun.report.junit.cases import CaseResult, JUnitCase
from matrixrun.report.junit.render import junit_name, render_cases
from matrixrun.report.terminal.lines import relative_to_cwd
from matrixrun.report.text import printable, shorten
from matrixrun.results.failures.rule_draft import format_when
from matrixrun.results.rule_status import describe_expected_error
from matrixrun.results.run import Run
from matrixrun.storage.run_folder import write_file
from matrixrun.triage.known_issues.findings import AuditFinding, WorkaroundCost

_MAX_REASONS = 3


def write_reports(findings: Sequence[AuditFinding], run: Run, folder: Path) -> None:
    cases = [_case(finding, folder) for finding in findings]
    if run.cut_short:
        reason = printable(run.cut_short)
        cases.append(JUnitCase("audit", "aborted", outcome=CaseResult("error", "error", reason, reason)))
    for number, document in enumerate(render_cases(run, cases), 1):
        write_file(folder / junit_name(number), [document])
    write_file(folder / "audit.json", [json.dumps(to_json(findings)).encode(), b"\n"])


def to_text(findings: Sequence[AuditFinding], folder: Path) -> str:
    blocks = [
        f"{finding.rule.name}: {_headline(finding)}\n{_details(finding, folder)}" for finding in findings
    ]
    changes = sum(finding.should_change for finding in findings)
    total = f"Audited {plural(len(findings), 'rule')}: {changes or 'none'} should change."
    return "\n\n".join([*blocks, f"{total}\nReports: {relative_to_cwd(folder)}"])


def to_json(findings: Sequence[AuditFinding]) -> dict[str, Any]:
    rules = [
        {
            "name": finding.rule.name,
            "state": finding.state,
            "summary": _headline(finding),
            "should_change": finding.should_change,
            "origin": finding.rule.origin,
            "link": finding.rule.link,
            "cells": finding.cells,
            "tries": finding.tries,
            "failures": finding.failures,
            "when": finding.when,
            "found": finding.unexpected and str(finding.unexpected.cause),
            "cost": finding.cost and _cost_json(finding.cost),
        }
        for finding in findings
    ]
    return {"format": 1, "rules": rules}


def _headline(finding: AuditFinding) -> str:
    match finding.state:
        case "needed":
            return "still needed"
        case "unneeded":
            return "no longer needed"
        case "narrower" if finding.failures:
            return f"needed only for {finding.condition}"
        case "narrower":
            return f"needed only for {finding.condition}, if at all: that could not be tested here"
        case "different":
            return "fails differently now"
        case "untested":
            return "could not be tested here"


def _details(finding: AuditFinding, folder: Path) -> str:
    """Return the labelled rows that are printed under a rule's headline."""
    rule, unexpected = finding.rule, finding.unexpected
    rows = [("issue", rule.link)]
    if finding.tries:
        tries = "1 try" if finding.tries == 1 else f"{finding.tries:,} tries"
        any_failed = finding.failures or unexpected
        outcome = f"{finding.failures:,} failed as expected" if any_failed else "all passed"
        rows.append(("lifted", f"{tries} of {plural(finding.cells, 'cell')}: {outcome}"))
    for reason, count in Counter(finding.untested).most_common(_MAX_REASONS):
        rows.append(("untested", f"{plural(count, 'cell')}: {reason}" if finding.tries else reason))
    if unexpected:
        expected = (
            "a pass with the workaround" if unexpected.with_workaround else describe_expected_error(rule)
        )
        rows.append(("expected", expected))
        rows.append(("found", f"{unexpected.cause} (kind {unexpected.cause.kind})"))
        rows.append(("cell", unexpected.cell.id))
        if unexpected.attempt.log:
            rows.append(("log", str(relative_to_cwd(folder) / "trials" / unexpected.attempt.log)))
    if finding.cost:
        rows.append(("cost", _cost_text(finding.cost)))
    if finding.expired:
        rows.append(("expired", f"on {rule.expires}, so runs no longer apply it"))
    if finding.should_change:
        rows.append(("edit", f"{rule.origin}: {_advice(finding)}"))
    else:
        rows.append(("rule", rule.origin))
    return "\n".join(
        f"  {label:<10}{printable(text if label == 'edit' else shorten(text, 600))}" for label, text in rows
    )


def _advice(finding: AuditFinding) -> str:
    if finding.when:
        return f"write when: {format_when(finding.when)}"
    if finding.state == "different":
        return "investigate the new failure, then change the rule or add another"
    if finding.state != "unneeded":
        return "set a new date in `expires`, or remove it"
    if finding.tries == finding.cells and finding.rule.action != "xfail":
        return "remove it; or, if the failure is a race, add `strict: false` to audit it with more tries"
    return "remove it"


def _cost_text(cost: WorkaroundCost) -> str:
    applied, lifted = f"{cost.applied:.1f} s", f"{cost.lifted:.1f} s"
    if cost.comparable:
        return f"{cost.applied - cost.lifted:+.1f} s/cell: {applied} with the workaround, {lifted} without"
    return f"{applied}/cell with the workaround; without it, every try failed after about {lifted}"


def _cost_json(cost: WorkaroundCost) -> dict[str, float | None]:
    seconds = round(cost.applied - cost.lifted, 3) if cost.comparable else None
    return {"seconds": seconds, "with": round(cost.applied, 3), "without": round(cost.lifted, 3)}


def _case(finding: AuditFinding, folder: Path) -> JUnitCase:
    message = printable(shorten(_headline(finding), 400))
    # Jenkins and GitLab attach whatever file a line of this form names.
    body = f"{message}\n{_details(finding, folder)}".replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    outcome = None
    if finding.should_change:
        outcome = CaseResult("failure", "fail", f"{message} ({printable(finding.rule.origin)})", body)
    elif finding.state == "untested":
        outcome = CaseResult("skipped", "skipped", message, body)
    return JUnitCase("audit", printable(finding.rule.name), finding.seconds, outcome, output=body)
