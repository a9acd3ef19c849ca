"""What a cell's attempts, rules and comparison add up to."""

import datetime
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from matrixrun.core.attempt import Attempt, fast_paths_dropped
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
LEAK = "Leak"


@dataclass(frozen=True)
class Judgement:
    """`rules` are those that bore on it. `attempt` is the one that decided. `notes` are whole sentences."""

    verdict: Verdict
    red: bool = False
    reason: str = ""
    cause: Cause | None = None
    rules: tuple[Rule, ...] = ()
    notes: tuple[str, ...] = ()
    attempt: Attempt | None = None


def judge_skip(cell: Cell, skip: CellSkipped, settings: Settings) -> Judgement:
    if skip.rule is None and settings.unfit == "fail":
        return Judgement("error", True, f"does not fit, and unfit=fail: {skip.reason}")
    return Judgement("skipped", reason=skip.reason, rules=tuple(r for r in cell.rules if r.name == skip.rule))


def judge(
    cell: Cell,
    attempts: Sequence[Attempt],
    comparison: CellCompared | None,
    settings: Settings,
    today: datetime.date,
) -> Judgement:
    """Judge a finished cell, which has at least one attempt that counts."""
    counted = [attempt for attempt in attempts if attempt.counts]
    rounds = list({attempt.round: attempt for attempt in counted}.values())
    failed = [attempt for attempt in rounds if attempt.ending not in ("passed", "skipped")]
    if failed:
        tally = f"failed in {len(failed)} of {len(rounds)} rounds: " if len(rounds) > 1 else ""
        found = [_judge_failure(a, a.ending, a, recorded_statuses(cell, a, today), tally) for a in failed]
        # One round that fails in a new way outweighs any number that fail as expected.
        judgement = next((each for each in reversed(found) if each.red), found[-1])
        assert judgement.attempt is not None
        judgement = replace(judgement, notes=judgement.notes + _earlier_causes(counted, judgement.attempt))
    else:
        judgement = _judge_pass(counted, comparison, recorded_statuses(cell, counted[-1], today))
    leaks = [leak for attempt in attempts for leak in attempt.leaks]
    if leaks and settings.leaks == "fail" and not judgement.red:
        cause = Cause(type=LEAK, message="; ".join(leak.detail for leak in leaks[:5]), kind="resources")
        return Judgement(
            "failed", True, str(cause), cause, judgement.rules, judgement.notes, judgement.attempt
        )
    return judgement


def _judge_pass(
    counted: list[Attempt], comparison: CellCompared | None, found: list[RuleStatus]
) -> Judgement:
    last = counted[-1]
    if last.ending == "skipped":
        return Judgement("skipped", reason="; ".join(last.notes), attempt=last)
    if comparison and comparison.cause:
        return _judge_failure(last, "failed" if comparison.judged else "error", comparison, found, "")
    workarounds = _workarounds(last, found)
    notes = tuple(f"Passed only in this form: {_form(rule)}. Workaround {rule}" for rule in workarounds)
    xfails = active_rules(found, "xfail")
    if failures := [attempt for attempt in counted if attempt.cause]:
        causes = [attempt.cause for attempt in failures if attempt.cause]
        known = [
            rule
            for rule in (*active_rules(found, "flaky"), *xfails)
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
    return Judgement("passed", False, " ".join(notes), None, workarounds, notes, last)


def _judge_failure(
    attempt: Attempt, ending: str, failure: Attempt | CellCompared, found: list[RuleStatus], tally: str
) -> Judgement:
    cause = failure.cause
    assert cause is not None, "every failure is given a cause"
    workarounds = _workarounds(attempt, found)
    notes = [f"Ran with {_form(rule)}. Workaround {rule}" for rule in workarounds]
    if ending == "error":
        return Judgement("error", True, f"{tally}{cause}", cause, workarounds, tuple(notes), attempt)
    xfails = active_rules(found, "xfail")
    if rule := next((rule for rule in xfails if recorded_match(rule, failure)), None):
        return Judgement(
            "xfailed", False, f"{tally}{rule}", cause, (rule, *workarounds), tuple(notes), attempt
        )
    expecting = (*xfails, *active_rules(found, "flaky"))
    for rule in expecting:
        if recorded_match(rule, failure):
            notes.append(f"Retried in vain under flaky rule {rule}")
        else:
            notes.append(
                f"Rule {rule.name} ({rule.link}) is about another failure.\n"
                f"  expected: {describe_expected_error(rule)}\n  found:    {cause} (kind {cause.kind})"
            )
    notes += [
        f"Rule {each.rule.name} ({each.rule.link}) is {each.state}: {each.why}."
        for each in found
        if each.state in ("dormant", "expired")
    ]
    idle = [rule for rule in active_rules(found, "workaround") if rule not in workarounds]
    notes += [f"Rule {rule.name} ({rule.link}) {NO_EFFECT_MESSAGE}." for rule in idle]
    verdict: Verdict = "timeout" if ending == "timeout" else "failed"
    return Judgement(
        verdict, True, f"{tally}{cause}", cause, (*expecting, *workarounds), tuple(notes), attempt
    )


def _earlier_causes(attempts: Sequence[Attempt], shown: Attempt) -> tuple[str, ...]:
    """Return a note for each other cause that went away when a fast path was dropped."""
    notes = []
    for before, after in itertools.pairwise(
        a for a in attempts if a.round == shown.round and a.number <= shown.number
    ):
        dropped = fast_paths_dropped(before, warm=after.warm, seeded=after.seeded)
        if dropped and before.cause and after.cause and signature(before.cause) != signature(after.cause):
            earlier = f"Attempt {before.number} had failed in another way: {before.cause}"
            notes.append(f"Attempt {after.number} started {dropped}. {earlier}")
    return tuple(notes)


def _workarounds(attempt: Attempt, found: list[RuleStatus]) -> tuple[Rule, ...]:
    return tuple(each.rule for each in found if each.rule.name in attempt.workarounds)


def _form(rule: Rule) -> str:
    return ", ".join(f"{key}={str(v).lower() if isinstance(v, bool) else v}" for key, v in rule.set.items())
