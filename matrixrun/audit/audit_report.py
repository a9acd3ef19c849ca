"""An audit's findings as text, as JSON, and as JUnit with one case for each rule."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matrixrun.audit.findings import Cost, Finding
from matrixrun.judge.draft import when_text
from matrixrun.judge.run import Run
from matrixrun.judge.standing import expectation
from matrixrun.report.folder import write_file
from matrixrun.report.junit import junit_name, render_cases
from matrixrun.report.junit_cases import Case, Outcome
from matrixrun.report.lines import near
from matrixrun.report.text import plural, printable, shorten

_MOST_REASONS = 3


def write(findings: Sequence[Finding], run: Run, folder: Path) -> None:
    cases = [_case(finding, folder) for finding in findings]
    if run.cut_short:
        why = printable(run.cut_short)
        cases.append(Case("audit", "aborted", outcome=Outcome("error", "error", why, why)))
    for number, document in enumerate(render_cases(run, cases), 1):
        write_file(folder / junit_name(number), [document])
    write_file(folder / "audit.json", [json.dumps(as_json(findings)).encode(), b"\n"])


def as_text(findings: Sequence[Finding], folder: Path) -> str:
    blocks = [f"{each.rule.name}: {_headline(each)}\n{_details(each, folder)}" for each in findings]
    changes = sum(each.should_change for each in findings)
    total = f"Audited {plural(len(findings), 'rule')}: {changes or 'none'} should change."
    return "\n\n".join([*blocks, f"{total}\nReports: {near(folder)}"])


def as_json(findings: Sequence[Finding]) -> dict[str, Any]:
    rules = [
        {
            "name": each.rule.name,
            "state": each.state,
            "summary": _headline(each),
            "should_change": each.should_change,
            "origin": each.rule.origin,
            "link": each.rule.link,
            "cells": each.cells,
            "tries": each.tries,
            "failures": each.failures,
            "when": each.when,
            "found": each.other and str(each.other.cause),
            "cost": each.cost and _cost_json(each.cost),
        }
        for each in findings
    ]
    return {"format": 1, "rules": rules}


def _headline(finding: Finding) -> str:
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


def _details(finding: Finding, folder: Path) -> str:
    rule, other = finding.rule, finding.other
    rows = [("issue", rule.link)]
    if finding.tries:
        tries = (
            f"{finding.tries:,} {'try' if finding.tries == 1 else 'tries'} of {plural(finding.cells, 'cell')}"
        )
        outcome = (
            "passed" if not finding.failures and not other else f"{finding.failures:,} failed as it says"
        )
        rows.append(("lifted", f"{tries}: {'all ' * (outcome == 'passed')}{outcome}"))
    for reason, count in Counter(finding.untested).most_common(_MOST_REASONS):
        rows.append(("untested", f"{plural(count, 'cell')}: {reason}" if finding.tries else reason))
    if other:
        rows.append(("expected", "a pass with the workaround" if other.in_force else expectation(rule)))
        rows += [("found", f"{other.cause} (kind {other.cause.kind})"), ("cell", other.cell.id)]
        rows += [("log", str(near(folder) / "trials" / other.attempt.log))] if other.attempt.log else []
    if finding.cost:
        rows.append(("cost", _cost_text(finding.cost)))
    if finding.expired:
        rows.append(("expired", f"on {rule.expires}, so runs no longer apply it"))
    rows.append(
        ("edit", f"{rule.origin}: {_advice(finding)}") if finding.should_change else ("rule", rule.origin)
    )
    return "\n".join(
        f"  {label:<10}{printable(text if label == 'edit' else shorten(text, 600))}" for label, text in rows
    )


def _advice(finding: Finding) -> str:
    if finding.when:
        return f"write when: {when_text(finding.when)}"
    if finding.state == "unneeded" and finding.tries == finding.cells and finding.rule.action != "xfail":
        return "remove it; or if the fault is a race, add `strict: false`, which gets it more tries"
    advice = {
        "unneeded": "remove it",
        "different": "look into the new failure, then change the rule or add one",
    }
    return advice.get(finding.state, "set a new date in `expires`, or remove it")


def _cost_text(cost: Cost) -> str:
    applied, lifted = f"{cost.applied:.1f} s", f"{cost.lifted:.1f} s"
    if cost.comparable:
        return f"{cost.applied - cost.lifted:+.1f} s a cell: {applied} with the workaround, {lifted} without"
    return f"{applied} a cell with the workaround; without it none passed, failing after {lifted}"


def _cost_json(cost: Cost) -> dict[str, float | None]:
    seconds = round(cost.applied - cost.lifted, 3) if cost.comparable else None
    return {"seconds": seconds, "with": round(cost.applied, 3), "without": round(cost.lifted, 3)}


def _case(finding: Finding, folder: Path) -> Case:
    message = printable(shorten(_headline(finding), 400))
    # Jenkins and GitLab attach whatever file a line of this form names.
    body = f"{message}\n{_details(finding, folder)}".replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    outcome = None
    if finding.should_change:
        outcome = Outcome("failure", "fail", f"{message} ({printable(finding.rule.origin)})", body)
    elif finding.state == "untested":
        outcome = Outcome("skipped", "skipped", message, body)
    return Case("audit", printable(finding.rule.name), finding.seconds, outcome, output=body)
