"""Computes a cell's verdict from its attempts, its rules, its gates and its baseline."""

import datetime
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from matrixrun.core.attempt import Attempt, fast_paths_dropped
from matrixrun.core.baseline import GateResult
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.events import CellCompared, CellSkipped
from matrixrun.core.rule import Rule
from matrixrun.core.settings import Settings
from matrixrun.diagnose.signature import signature
from matrixrun.results.rule_status import (
    NO_EFFECT_MESSAGE,
    RuleStatus,
    active_rules,
    describe_expected_error,
    recorded_match,
    recorded_statuses,
)

Verdict = Literal["passed", "flaky", "xfailed", "xpassed", "failed", "timeout", "error", "skipped", "not_run"]
LEAK = "Leak"  # The type of the cause that `leaks=fail` gives.
_MAX_LISTED_LEAKS = 5


@dataclass(frozen=True)
class Judgement:
    """A verdict, with what the reports need to explain it."""

    verdict: Verdict
    red: bool = False  # Whether the cell fails the run.
    reason: str = ""
    cause: Cause | None = None
    rules: tuple[Rule, ...] = ()  # The rules that affected the verdict.
    notes: tuple[str, ...] = ()  # Whole sentences.
    attempt: Attempt | None = None  # The attempt that decided the verdict.
    gates: tuple[GateResult, ...] = ()


def judge_skip(cell: Cell, skip: CellSkipped, settings: Settings) -> Judgement:
    """Judge a cell that a rule skipped, or that fits no node."""
    if skip.rule is None and settings.unfit == "fail":
        return Judgement("error", True, f"does not fit, and unfit=fail: {skip.reason}")
    return Judgement(
        "skipped", reason=skip.reason, rules=tuple(rule for rule in cell.rules if rule.name == skip.rule)
    )


def with_comparison(attempt: Attempt, comparison: CellCompared | None) -> Attempt:
    """Return the attempt as a failure if its answers differ, it breaks a gate, or it was not judged."""
    if attempt.ending != "passed" or comparison is None or comparison.cause is None:
        return attempt
    return replace(
        attempt,
        ending="failed" if comparison.judged else "error",
        cause=comparison.cause,
        rule_results=comparison.rule_results,
    )


def last_of_each_round(attempts: Iterable[Attempt]) -> list[Attempt]:
    return list({attempt.round: attempt for attempt in attempts}.values())


def without_superseded(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Leave out the attempts that followed other cells on an engine, and were then made again alone."""
    last = {attempt.round: attempt for attempt in attempts}
    return [each for each in attempts if not each.follows_other_cells or each is last[each.round]]


def judge(
    cell: Cell,
    attempts: Sequence[Attempt],
    comparisons: Mapping[int, CellCompared],
    settings: Settings,
    today: datetime.date,
) -> Judgement:
    """Judge a finished cell, which has at least one attempt that counts."""
    by_number = {attempt.number: attempt for attempt in without_superseded(attempts) if attempt.counts}
    counted = [with_comparison(attempt, comparisons.get(number)) for number, attempt in by_number.items()]
    rounds = last_of_each_round(counted)
    failed = [attempt for attempt in rounds if attempt.ending not in ("passed", "skipped")]
    if failed:
        # A gate that judges all rounds together is recorded with only the last.
        is_pooled = any(failed_over_rounds(comparisons.get(attempt.number)) for attempt in failed)
        prefix = (
            f"failed in {len(failed)} of {len(rounds)} rounds: " if len(rounds) > 1 and not is_pooled else ""
        )
        judgements = {
            attempt.number: _judge_failure(attempt, recorded_statuses(cell, attempt, today), prefix)
            for attempt in failed
        }
        # One round that fails in a new way outweighs any number that fail as expected.
        # The cell's own failure is reported before a failed comparison, and a later one before an earlier.
        number = max(judgements, key=lambda n: (judgements[n].red, n not in comparisons, n))
        judgement, attempt = judgements[number], by_number[number]
        notes = judgement.notes + _earlier_causes(counted, attempt)
        judgement = replace(judgement, notes=notes, attempt=attempt)
    else:
        judgement = _judge_pass(counted, recorded_statuses(cell, counted[-1], today))
    if shared := _shared_engine_failures(attempts, comparisons, by_number):
        judgement = replace(judgement, notes=judgement.notes + shared)
    if comparisons:
        judgement = replace(judgement, gates=_gate_results(rounds, comparisons))
    leaks = [leak for attempt in attempts for leak in attempt.leaks]
    if leaks and settings.leaks == "fail" and not judgement.red:
        cause = Cause(
            type=LEAK, message="; ".join(leak.detail for leak in leaks[:_MAX_LISTED_LEAKS]), kind="resources"
        )
        return replace(judgement, verdict="failed", red=True, reason=str(cause), cause=cause)
    return judgement


def _shared_engine_failures(
    attempts: Sequence[Attempt], comparisons: Mapping[int, CellCompared], counted: Container[int]
) -> tuple[str, ...]:
    """Return a note for each failure that does not count, because other cells had used the engine."""
    return tuple(
        f"Attempt {attempt.number} failed after other cells on its engine, so it ran again alone: {cause}"
        for attempt in attempts
        if attempt.follows_other_cells and attempt.number not in counted
        if (cause := with_comparison(attempt, comparisons.get(attempt.number)).cause)
    )


def _gate_results(
    rounds: Sequence[Attempt], comparisons: Mapping[int, CellCompared]
) -> tuple[GateResult, ...]:
    """Return each gate's result in the last round, or in an earlier one in which it did not hold."""
    results: dict[str, GateResult] = {}
    for comparison in (comparisons[attempt.number] for attempt in rounds if attempt.number in comparisons):
        for gate in comparison.gates:
            if gate.is_red or not (gate.metric in results and results[gate.metric].is_red):
                results[gate.metric] = gate
    return tuple(results.values())


def failed_over_rounds(comparison: CellCompared | None) -> bool:
    """Whether a gate failed that judges all rounds together."""
    return comparison is not None and any(
        gate.state == "failed" and gate.rounds > 1 for gate in comparison.gates
    )


def _judge_pass(counted: list[Attempt], statuses: list[RuleStatus]) -> Judgement:
    """Judge a cell in which no round failed. It may still be skipped, flaky or xpassed."""
    last = counted[-1]
    if last.ending == "skipped":
        if expected := _expected_by_pytest(last, "xfailed"):
            return Judgement("xfailed", reason=expected, attempt=last)
        return Judgement("skipped", reason="; ".join(last.notes), attempt=last)
    workarounds = _applied_workarounds(last, statuses)
    notes = tuple(
        f"Passed only in this form: {_describe_changes(rule)}. Workaround {rule}" for rule in workarounds
    )
    xfails = active_rules(statuses, "xfail")
    if failures := [attempt for attempt in counted if attempt.cause]:
        causes = [attempt.cause for attempt in failures if attempt.cause]
        known = [
            rule
            for rule in (*active_rules(statuses, "flaky"), *xfails)
            if any(recorded_match(rule, failure) for failure in failures)
        ]
        dropped = fast_paths_dropped(failures[-1], warm=last.warm, seeded=last.seeded)
        how = f", started {dropped}" if dropped else ""
        reason = f"passed on attempt {last.number}{how}; before that: {causes[-1]}"
        notes += _earlier_causes(counted, failures[-1])
        reason += "".join(f"; known issue {rule}" for rule in known)
        return Judgement("flaky", False, reason, causes[-1], (*known, *workarounds), notes, last)
    if xfails:
        strict = [rule for rule in xfails if rule.strict]
        reason = "; ".join(
            f"passed, but rule {rule.name} expects a failure ({rule.link})"
            + (f": remove or narrow it at {rule.origin}" if rule.strict else "")
            for rule in strict or xfails
        )
        return Judgement("xpassed", bool(strict), reason, None, (*xfails, *workarounds), notes, last)
    if expected := _expected_by_pytest(last, "xpassed"):
        return Judgement("xpassed", False, f"passed, but {expected}", None, workarounds, notes, last)
    return Judgement("passed", False, " ".join(notes), None, workarounds, notes, last)


def _expected_by_pytest(attempt: Attempt, outcome: str) -> str | None:
    """Explain an outcome that pytest's mark `xfail` gave, unless another test of the cell simply passed."""
    tests = [test for test in attempt.tests if test.subtest is None]
    reasons = dict.fromkeys(test.reason for test in tests if test.outcome == outcome)
    if not reasons or any(test.outcome == "passed" for test in tests):
        return None
    return f"pytest expects it to fail: {'; '.join(filter(None, reasons))}".removesuffix(": ")


def _judge_failure(attempt: Attempt, statuses: list[RuleStatus], prefix: str) -> Judgement:
    """Judge the last attempt of a failed round. `prefix` is text that gives the count of rounds."""
    cause = attempt.cause
    assert cause is not None, "every failure is given a cause"
    workarounds = _applied_workarounds(attempt, statuses)
    notes = [f"Ran with {_describe_changes(rule)}. Workaround {rule}" for rule in workarounds]
    if attempt.ending == "error":
        return Judgement("error", True, f"{prefix}{cause}", cause, workarounds, tuple(notes))
    xfails = active_rules(statuses, "xfail")
    if rule := next((rule for rule in xfails if recorded_match(rule, attempt)), None):
        return Judgement("xfailed", False, f"{prefix}{rule}", cause, (rule, *workarounds), tuple(notes))
    expecting_rules = (*xfails, *active_rules(statuses, "flaky"))
    for rule in expecting_rules:
        if recorded_match(rule, attempt):
            notes.append(f"Retried in vain under flaky rule {rule}")
        else:
            notes.append(
                f"Rule {rule.name} ({rule.link}) is about another failure.\n"
                f"  expected: {describe_expected_error(rule)}\n  found:    {cause} (kind {cause.kind})"
            )
    notes += [
        f"Rule {status.rule.name} ({status.rule.link}) is {status.state}: {status.why}."
        for status in statuses
        if status.state in ("dormant", "expired")
    ]
    unapplied = [rule for rule in active_rules(statuses, "workaround") if rule not in workarounds]
    notes += [f"Rule {rule.name} ({rule.link}) {NO_EFFECT_MESSAGE}." for rule in unapplied]
    verdict: Verdict = "timeout" if attempt.ending == "timeout" else "failed"
    return Judgement(verdict, True, f"{prefix}{cause}", cause, (*expecting_rules, *workarounds), tuple(notes))


def _earlier_causes(attempts: Sequence[Attempt], last: Attempt) -> tuple[str, ...]:
    """Return a note for each other cause that went away when a fast path was dropped."""
    notes = []
    for before, after in itertools.pairwise(
        attempt for attempt in attempts if attempt.round == last.round and attempt.number <= last.number
    ):
        dropped = fast_paths_dropped(before, warm=after.warm, seeded=after.seeded)
        if dropped and before.cause and after.cause and signature(before.cause) != signature(after.cause):
            earlier = f"Attempt {before.number} had failed in another way: {before.cause}"
            notes.append(f"Attempt {after.number} started {dropped}. {earlier}")
    return tuple(notes)


def _applied_workarounds(attempt: Attempt, statuses: list[RuleStatus]) -> tuple[Rule, ...]:
    return tuple(status.rule for status in statuses if status.rule.name in attempt.workarounds)


def _describe_changes(rule: Rule) -> str:
    return ", ".join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in rule.set.items()
    )
