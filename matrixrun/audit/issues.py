"""The list of rules: where each is, what it covers here, and how it last fared."""

import dataclasses
import datetime
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matrixrun.audit.github import GitHub, Upstream
from matrixrun.audit.survey import Coverage, Survey
from matrixrun.core.rule import Rule
from matrixrun.history.records import History, RuleOutcome
from matrixrun.history.store import load_history
from matrixrun.judge.run import day_of
from matrixrun.judge.standing import is_expired
from matrixrun.report.commands import shell_line
from matrixrun.report.text import plural


@dataclass(frozen=True, kw_only=True)
class Entry:
    """`cells` counts a cell once, on whichever device the rule covers it."""

    rule: Rule
    suites: tuple[str, ...]
    cells: int
    last: RuleOutcome | None
    upstream: Upstream | None


def entries(survey: Survey, github: GitHub | None) -> list[Entry]:
    histories = {path: load_history(path) for path in set(survey.histories.values())}
    of_suite = {suite: histories[path] for suite, path in survey.histories.items()}
    return [
        Entry(
            rule=each.rule,
            suites=tuple({cell.suite: None for cell in each.cells}),
            cells=len({cell.key for cell in each.cells}),
            last=_last(each, of_suite),
            upstream=github.state_of(each.rule) if github else None,
        )
        for each in survey.rules
    ]


def as_text(found: Sequence[Entry], today: datetime.date) -> str:
    blocks = ["\n".join(_lines(entry, today)) for entry in found]
    closed = sum(bool(entry.upstream and entry.upstream.state == "closed") for entry in found)
    return "\n\n".join([*blocks, plural(len(found), "rule") + (f", {closed} to audit." if closed else ".")])


def as_json(found: Sequence[Entry]) -> dict[str, Any]:
    rules = [
        {
            **{name: getattr(entry.rule, name) for name in ("name", "origin", "link", "action", "reason")},
            "suites": entry.suites,
            "cells": entry.cells,
            "last": entry.last and dataclasses.asdict(entry.last),
            "upstream": entry.upstream and dataclasses.asdict(entry.upstream),
        }
        for entry in found
    ]
    return {"format": 1, "rules": rules}


def _last(coverage: Coverage, histories: Mapping[str, History]) -> RuleOutcome | None:
    found = [
        last for suite in coverage.suites if (last := histories[suite].of_rule(suite, coverage.rule.name))
    ]
    latest = max(found, key=lambda each: each.time, default=None)
    if latest is None:
        return None
    verdicts = sum((Counter(each.verdicts) for each in found if each.time == latest.time), Counter[str]())
    return dataclasses.replace(latest, verdicts=dict(verdicts))


def _lines(entry: Entry, today: datetime.date) -> list[str]:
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
        rows["last"] = f"{tally} on {day_of(last.time)}, in {last.run}"
    if upstream:
        rows["github"] = upstream.detail
    if upstream and upstream.state == "closed":
        suites = [f"suite={','.join(entry.suites)}"] * bool(entry.suites) + ["-m"] * (len(entry.suites) > 1)
        rows["audit"] = f"closed does not mean fixed: {shell_line(['matrixrun', 'audit', *suites])}"
    head = f"{rule.name}  {', '.join([rule.action, *limits])}  {rule.origin}"
    return [head, *(f"  {label:<8}{text}" for label, text in rows.items())]
