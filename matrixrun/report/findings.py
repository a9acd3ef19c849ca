"""Summarizes a run for the terminal, summary.md and report.html: its outcome, failures and rules."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from matrixrun.core.machine import Facts
from matrixrun.core.plural import plural
from matrixrun.core.rule import Rule
from matrixrun.diagnose.signature import signature
from matrixrun.report import describe
from matrixrun.report.describe import JudgedCells
from matrixrun.report.gates import GatedCell, gated_cells, noise_warnings
from matrixrun.report.html.statuses import VERDICT_ORDER
from matrixrun.report.shared_engines import cells_by_engine, shared_engine_warnings
from matrixrun.report.slow_clients import slow_client_warnings
from matrixrun.report.slowdowns import slowdown_warnings
from matrixrun.results.failures.groups import failure_groups
from matrixrun.results.rule_status import is_expired, rule_status
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement, Verdict, last_of_each_round


@dataclass(frozen=True, kw_only=True)
class CellGroup:
    """Cells that are reported together, because they have the same cause, skip reason or kind of leak."""

    label: str  # A verdict, or "leak".
    text: str
    records: tuple[CellRecord, ...]
    judgement: Judgement  # The first cell's judgement.
    explanation: str = ""  # Which axes separate these cells from those that passed.
    draft: str | None = None  # The YAML of a rule that would match these cells.
    own_texts: Mapping[str, str] = field(default_factory=dict)  # By cell key, if the cells' leaks differ.


class _GroupMember(NamedTuple):
    """One cell's entry in a group. Members with the same label and key are grouped."""

    label: str
    key: str
    text: str
    record: CellRecord
    judgement: Judgement


@dataclass(frozen=True, kw_only=True)
class RuleUsage:
    """How a rule was used in a run."""

    rule: Rule
    state: str  # applied, stale, unused, dormant, expired or disabled.
    detail: str


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The content that all summaries of a run share."""

    outcome: str
    counts: dict[Verdict, int]  # Only the verdicts that occur, the worst first.
    failures: list[CellGroup]
    other_groups: list[CellGroup]  # Flaky cells, skipped cells and leaks.
    warnings: list[str]
    gated: list[GatedCell]
    shared_engines: list[tuple[CellRecord, ...]]  # The cells of each, in turn.
    rules: list[RuleUsage]


def collect_findings(run: Run, judged: JudgedCells) -> Findings:
    counts = describe.count_verdicts(run, judged)
    failures = _failures(run, judged)
    if run.cut_short or counts["not_run"]:
        outcome = "Aborted"
    elif failures:
        outcome = "Failed"
    else:
        outcome = "Passed" if any(record.attempts for record, _ in judged) else "Nothing ran"
    return Findings(
        outcome=outcome,
        counts={verdict: counts[verdict] for verdict in VERDICT_ORDER if counts[verdict]},
        failures=failures,
        other_groups=_other_groups(judged),
        warnings=[
            *slowdown_warnings(run),
            *noise_warnings(judged),
            *slow_client_warnings(run),
            *shared_engine_warnings(judged),
            *dict.fromkeys(notice.text for notice in run.notices if notice.warning),
        ],
        gated=gated_cells(judged),
        shared_engines=cells_by_engine(judged),
        rules=_rule_usages(run, judged),
    )


def failure_rate(record: CellRecord) -> str:
    """Describe how many rounds of `repeat` failed. As in the verdict, a round's last attempt decides."""
    rounds = last_of_each_round(attempt for attempt in record.attempts if attempt.counts)
    if len(rounds) <= 1 or _has_regressed(record):
        return ""
    failed = sum(attempt.ending not in ("passed", "skipped") for attempt in rounds)
    return f"failed in {failed} of {len(rounds)} rounds ({failed / len(rounds):.0%})"


def _has_regressed(record: CellRecord) -> bool:
    """Whether a gate failed. Its rounds are measurements, which pass as attempts."""
    return any(gate.is_red for comparison in record.comparisons.values() for gate in comparison.gates)


def _failures(run: Run, judged: JudgedCells) -> list[CellGroup]:
    red = {record.cell.key: judgement for record, judgement in judged if judgement.red}
    groups = []
    for failure in failure_groups(run, judged):
        first = red[failure.records[0].cell.key]
        groups.append(
            CellGroup(
                label=first.verdict,
                text=str(failure.cause),
                records=failure.records,
                judgement=first,
                explanation=failure.explanation,
                draft=failure.draft,
            )
        )
    without_cause = (
        _GroupMember(judgement.verdict, judgement.reason, judgement.reason, record, judgement)
        for record, judgement in judged
        if judgement.red and not judgement.cause
    )
    return groups + _group(without_cause)


def _other_groups(judged: JudgedCells) -> list[CellGroup]:
    members = []
    for record, judgement in judged:
        cause, reason = judgement.cause, judgement.reason
        if judgement.verdict == "flaky" and cause:
            members.append(_GroupMember("flaky", signature(cause), str(cause), record, judgement))
        elif judgement.verdict == "skipped" and not judgement.red and not judgement.rules:
            members.append(_GroupMember("skipped", reason, reason, record, judgement))
        if leaks := [leak for attempt in record.attempts for leak in attempt.leaks]:
            kinds = ", ".join(sorted({leak.kind for leak in leaks}))
            text = describe.leak_summary(record.attempts)
            # Each overrun has its own budget and peak, so its cell is always listed.
            key = text if "gpu_budget" in kinds else kinds
            members.append(_GroupMember("leak", key, text, record, judgement))
    return sorted(_group(members), key=lambda group: group.label)


def _group(members: Iterable[_GroupMember]) -> list[CellGroup]:
    """Group the members, the largest group first. A group shows the text of its first member."""
    by_key: dict[tuple[str, str], list[_GroupMember]] = {}
    for member in members:
        by_key.setdefault((member.label, member.key), []).append(member)
    groups = []
    for first, *others in by_key.values():
        records = (first.record, *(member.record for member in others))
        group = CellGroup(label=first.label, text=first.text, records=records, judgement=first.judgement)
        # One cell's pid or file must not be shown as that of the others.
        if first.label == "leak" and any(member.text != first.text for member in others):
            own_texts = {member.record.cell.key: member.text for member in (first, *others)}
            group = replace(group, text=first.key, own_texts=own_texts)
        groups.append(group)
    return sorted(groups, key=lambda group: -len(group.records))


def _rule_usages(run: Run, judged: JudgedCells) -> list[RuleUsage]:
    """Return the usage of every rule. A rule that several suites share is listed once."""
    rules = {(rule.name, rule.origin): rule for suite in run.started.suites for rule in suite.rules}
    matched: dict[tuple[str, str], JudgedCells] = {key: [] for key in rules}
    for record, judgement in judged:
        for rule in record.cell.rules:
            matched.setdefault((rule.name, rule.origin), []).append((record, judgement))
    return [_rule_usage(run, rule, matched[key]) for key, rule in rules.items()]


def _rule_usage(run: Run, rule: Rule, matched: JudgedCells) -> RuleUsage:
    counts = Counter(judgement.verdict for _, judgement in matched if rule in judgement.rules)
    if not rule.enabled:
        state, detail = "disabled", "enabled is false"
    elif is_expired(rule, run.today):
        state, detail = "expired", f"it expired on {rule.expires}"
    elif counts:
        stale = rule.action == "xfail" and rule.strict and counts["xpassed"]
        state = "stale" if stale else "applied"
        detail = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICT_ORDER if counts[verdict])
    elif not matched:
        state, detail = "unused", "it matches no cell of this run"
    elif dormant := next(_dormant_reasons(run, rule, matched), None):
        state, detail = "dormant", dormant
    else:
        state, detail = "unused", f"it matches {plural(len(matched), 'cell')}, and affected no verdict"
    return RuleUsage(rule=rule, state=state, detail=detail)


def _dormant_reasons(run: Run, rule: Rule, matched: JudgedCells) -> Iterator[str]:
    for record, _ in matched:
        facts = record.attempts[-1].facts if record.attempts else Facts()
        if (status := rule_status(rule, record.cell, facts, run.today)).state == "dormant":
            yield status.why
