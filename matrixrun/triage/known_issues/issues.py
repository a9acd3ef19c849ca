"""Lists the rules: where each is defined, which cells it covers, and its last outcome."""

import dataclasses
import datetime
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matrixrun.core import shell
from matrixrun.core.plural import plural
from matrixrun.core.rule import Rule
from matrixrun.results.rule_status import is_expired
from matrixrun.results.run import date_from_timestamp
from matrixrun.storage.history.records import History, PastRuleOutcome
from matrixrun.storage.history.store import load_history
from matrixrun.triage.known_issues.github import GitHub, IssueStatus
from matrixrun.triage.known_issues.inventory import Inventory, RuleCoverage


@dataclass(frozen=True, kw_only=True)
class RuleEntry:
    """One rule in the listing."""

    rule: Rule
    suites: tuple[str, ...]
    cells: int  # a cell counts once, even if the rule covers it on several devices
    last: PastRuleOutcome | None
    upstream: IssueStatus | None


def list_rules(inventory: Inventory, github: GitHub | None) -> list[RuleEntry]:
    histories = {path: load_history(path) for path in set(inventory.histories.values())}
    by_suite = {suite: histories[path] for suite, path in inventory.histories.items()}
    return [
        RuleEntry(
            rule=coverage.rule,
            suites=tuple({cell.suite: None for cell in coverage.cells}),
            cells=len({cell.key for cell in coverage.cells}),
            last=_last_outcome(coverage, by_suite),
            upstream=github.fetch_status(coverage.rule) if github else None,
        )
        for coverage in inventory.rules
    ]


def to_text(entries: Sequence[RuleEntry], today: datetime.date) -> str:
    blocks = ["\n".join(_lines(entry, today)) for entry in entries]
    closed = sum(bool(entry.upstream and entry.upstream.state == "closed") for entry in entries)
    return "\n\n".join([*blocks, plural(len(entries), "rule") + (f", {closed} to audit." if closed else ".")])


def to_json(entries: Sequence[RuleEntry]) -> dict[str, Any]:
    rules = [
        {
            **{name: getattr(entry.rule, name) for name in ("name", "origin", "link", "action", "reason")},
            "suites": entry.suites,
            "cells": entry.cells,
            "last": entry.last and dataclasses.asdict(entry.last),
            "upstream": entry.upstream and dataclasses.asdict(entry.upstream),
        }
        for entry in entries
    ]
    return {"format": 1, "rules": rules}


def _last_outcome(coverage: RuleCoverage, histories: Mapping[str, History]) -> PastRuleOutcome | None:
    """Return the rule's outcome in its latest run, summed over the suites of that run."""
    by_suite = (histories[suite].rule_outcome(suite, coverage.rule.name) for suite in coverage.suites)
    if not (outcomes := [outcome for outcome in by_suite if outcome]):
        return None
    latest = max(outcomes, key=lambda outcome: outcome.time)
    counts = (Counter(outcome.verdicts) for outcome in outcomes if outcome.time == latest.time)
    return dataclasses.replace(latest, verdicts=dict(sum(counts, Counter[str]())))


def _lines(entry: RuleEntry, today: datetime.date) -> list[str]:
    rule, last, upstream = entry.rule, entry.last, entry.upstream
    limits = [package + specifier for package, specifier in rule.versions.items()]
    if rule.expires:
        limits.append(f"{'expired' if is_expired(rule, today) else 'expires'} on {rule.expires}")
    if not rule.enabled:
        limits.append("disabled")
    rows = {
        "reason": rule.reason,
        "issue": rule.link,
        "covers": plural(entry.cells, "cell") + (f" of {', '.join(entry.suites)}" if entry.suites else ""),
        "last": "no run on record",
    }
    if last:
        tally = ", ".join(f"{count:,} {verdict}" for verdict, count in last.verdicts.items())
        rows["last"] = f"{tally} on {date_from_timestamp(last.time)}, in {last.run}"
    if upstream:
        rows["github"] = upstream.detail
    if upstream and upstream.state == "closed":
        suites = [f"suite={','.join(entry.suites)}"] if entry.suites else []
        multirun = ["-m"] if len(entry.suites) > 1 else []
        command = shell.join(["matrixrun", "audit", *suites, *multirun])
        rows["audit"] = f"closed does not mean fixed: {command}"
    head = f"{rule.name}  {', '.join([rule.action, *limits])}  {rule.origin}"
    return [head, *(f"  {label:<8}{text}" for label, text in rows.items())]
