"""A run's answer, as the terminal, summary.md and report.html give it: outcome, failures and rules."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from matrixrun.core.machine import Facts
from matrixrun.core.rule import Rule
from matrixrun.diagnose.signature import signature
from matrixrun.report import describe
from matrixrun.report.describe import JudgedCells
from matrixrun.report.slowdowns import slowdown_warnings
from matrixrun.report.text import plural
from matrixrun.results.failures.groups import failure_groups
from matrixrun.results.rule_status import is_expired, rule_status
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement, Verdict

# The worst first.
_ORDER: tuple[Verdict, ...] = (
    "failed",
    "timeout",
    "error",
    "xpassed",
    "not_run",
    "flaky",
    "xfailed",
    "passed",
    "skipped",
)


@dataclass(frozen=True, kw_only=True)
class Group:
    """Cells of which the same is to be said. `judgement` is the first one's."""

    word: str
    text: str
    records: tuple[CellRecord, ...]
    judgement: Judgement
    explanation: str = ""
    draft: str | None = None


@dataclass(frozen=True, kw_only=True)
class RuleState:
    rule: Rule
    state: str
    why: str


@dataclass(frozen=True, kw_only=True)
class Findings:
    """`counts` has only the verdicts that occur, the worst first. `remarks` are what is not red."""

    outcome: str
    counts: dict[Verdict, int]
    failures: list[Group]
    remarks: list[Group]
    warnings: list[str]
    rules: list[RuleState]


def findings_of(run: Run, judged: JudgedCells) -> Findings:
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
        counts={verdict: counts[verdict] for verdict in _ORDER if counts[verdict]},
        failures=failures,
        remarks=_remarks(judged),
        warnings=[
            *slowdown_warnings(run),
            *dict.fromkeys(notice.text for notice in run.notices if notice.warning),
        ],
        rules=_rules(run, judged),
    )


def failure_rate(record: CellRecord) -> str:
    """Under `repeat`. A round's last attempt speaks for it, as in the verdict."""
    rounds = {attempt.round: attempt for attempt in record.attempts if attempt.counts}.values()
    failed = sum(attempt.ending not in ("passed", "skipped") for attempt in rounds)
    return (
        f"failed in {failed} of {len(rounds)} rounds ({failed / len(rounds):.0%})" if len(rounds) > 1 else ""
    )


def _failures(run: Run, judged: JudgedCells) -> list[Group]:
    red = {record.cell.key: judgement for record, judgement in judged if judgement.red}
    groups = []
    for found in failure_groups(run, judged) if red else ():
        first = red[found.records[0].cell.key]
        groups.append(
            Group(
                word=first.verdict,
                text=str(found.cause),
                records=found.records,
                judgement=first,
                explanation=found.explanation,
                draft=found.draft,
            )
        )
    causeless = [(j.verdict, j.reason, j.reason, record, j) for record, j in judged if j.red and not j.cause]
    return groups + _grouped(causeless)


def _remarks(judged: JudgedCells) -> list[Group]:
    found = []
    for record, j in judged:
        if j.verdict == "flaky" and j.cause:
            found.append(("flaky", signature(j.cause), str(j.cause), record, j))
        elif not j.red and not j.rules and j.verdict == "skipped":
            found.append(("skipped", j.reason, j.reason, record, j))
        for leak in [leak for attempt in record.attempts for leak in attempt.leaks][:1]:
            # Each overrun has its own budget and peak, which a group would hide behind the first cell's.
            group = leak.detail if leak.kind == "gpu_budget" else leak.kind
            found.append(("leak", group, f"{leak.kind}: {leak.detail}", record, j))
    return sorted(_grouped(found), key=lambda group: group.word)


def _grouped(found: Iterable[tuple[str, str, str, CellRecord, Judgement]]) -> list[Group]:
    """From each cell's word, what makes cells alike, and text. The largest group is first."""
    groups: dict[tuple[str, str], tuple[str, Judgement, list[CellRecord]]] = {}
    for word, key, text, record, judgement in found:
        groups.setdefault((word, key), (text, judgement, []))[2].append(record)
    made = [
        Group(word=word, text=text, records=tuple(records), judgement=judgement)
        for (word, _), (text, judgement, records) in groups.items()
    ]
    return sorted(made, key=lambda group: -len(group.records))


def _rules(run: Run, judged: JudgedCells) -> list[RuleState]:
    """A rule that several suites share is listed once."""
    rules = {(rule.name, rule.origin): rule for suite in run.started.suites for rule in suite.rules}
    matched: dict[tuple[str, str], JudgedCells] = {key: [] for key in rules}
    for record, judgement in judged:
        for rule in record.cell.rules:
            matched.setdefault((rule.name, rule.origin), []).append((record, judgement))
    return [_state(run, rule, matched[key]) for key, rule in rules.items()]


def _state(run: Run, rule: Rule, matched: JudgedCells) -> RuleState:
    counts = Counter(j.verdict for _, j in matched if rule in j.rules)
    if not rule.enabled:
        state, why = "disabled", "enabled is false"
    elif is_expired(rule, run.today):
        state, why = "expired", f"it expired on {rule.expires}"
    elif counts:
        stale = rule.action == "xfail" and rule.strict and counts["xpassed"]
        state = "stale" if stale else "applied"
        why = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in _ORDER if counts[verdict])
    elif not matched:
        state, why = "unused", "it matches no cell of this run"
    elif dormant := next(_why_dormant(run, rule, matched), None):
        state, why = "dormant", dormant
    else:
        state, why = "unused", f"it matches {plural(len(matched), 'cell')}, and bore on no verdict"
    return RuleState(rule=rule, state=state, why=why)


def _why_dormant(run: Run, rule: Rule, matched: JudgedCells) -> Iterator[str]:
    for record, _ in matched:
        facts = record.attempts[-1].facts if record.attempts else Facts()
        if (found := rule_status(rule, record.cell, facts, run.today)).state == "dormant":
            yield found.why
