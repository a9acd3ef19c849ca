"""Decides whether a rule is still needed, from runs of its cells with the rule lifted (turned off)."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.pytest_result import causes_of
from matrixrun.core.rule import Rule
from matrixrun.core.when import matches, parse_comparisons
from matrixrun.results.failures.conditions import AxisIndex, When
from matrixrun.results.rule_status import is_expired, matches_failure, rule_status
from matrixrun.results.run import Run

State = Literal["needed", "unneeded", "narrower", "different", "untested"]
# A cell counts as fixed only if its passes are this unlikely at the pass rate of the cells that still fail.
_MAX_LUCKY_PASS_CHANCE = 0.01


@dataclass(frozen=True)
class RuleTrial:
    """A cell that a rule covers, and the copies of it that run without the rule."""

    cell: Cell
    probe: Rule  # the rule as a non-strict xfail, which only recognises the failure
    lifted: tuple[Cell, ...] = ()  # one copy for each try
    has_control: bool = False  # the cell also runs with its workaround, for comparison
    inactive_reason: str | None = None  # why the rule does not apply to the cell here


@dataclass(frozen=True)
class WorkaroundCost:
    """A cell's mean duration in seconds, with a workaround applied and with it lifted."""

    applied: float
    lifted: float
    comparable: bool  # the cell passed both ways


@dataclass(frozen=True, kw_only=True)
class AuditFinding:
    """The audit's conclusion about one rule."""

    rule: Rule
    state: State
    expired: bool
    cells: int
    tries: int  # those that passed or failed
    failures: int  # the tries that failed as the rule expects
    seconds: float
    untested: Sequence[str]  # a reason for each cell that was not tested
    condition: str | None = None  # describes the cells that still need the rule
    when: When | None = None  # a narrower `when` that matches those cells
    unexpected: "UnexpectedFailure | None" = None
    cost: WorkaroundCost | None = None

    @property
    def should_change(self) -> bool:
        return self.expired or self.state in ("unneeded", "narrower", "different")


@dataclass(frozen=True)
class UnexpectedFailure:
    """A failure that no rule matches."""

    cell: Cell
    cause: Cause
    attempt: Attempt
    with_workaround: bool = False


@dataclass
class _CellResult:
    cell: Cell
    inactive_reason: str | None
    passed: list[Attempt] = field(default_factory=list)
    reproduced: list[Attempt] = field(default_factory=list)
    unexpected: list[UnexpectedFailure] = field(default_factory=list)
    untested_reason: str = "a filter excluded it"
    control: Attempt | None = None  # the passing attempt with the workaround applied

    @property
    def tries(self) -> int:
        unexpected = sum(not failure.with_workaround for failure in self.unexpected)
        return len(self.passed) + len(self.reproduced) + unexpected


def evaluate_rule(rule: Rule, trials: Sequence[RuleTrial], run: Run) -> AuditFinding:
    results = [_cell_result(rule, trial, run) for trial in trials]
    covered = [result for result in results if result.tries or not result.inactive_reason]
    tested = [result for result in covered if result.tries]
    failing = [result for result in tested if result.reproduced]
    unexpected = next((failure for result in tested for failure in result.unexpected), None)
    fixed = _fixed_cells(tested, failing)
    condition, when = None, None
    state: State
    if not tested:
        state = "untested"
    elif unexpected:
        state = "different"
    elif len(fixed) == len(covered):
        state = "unneeded"
    elif fixed:
        state = "narrower"
        fixed_keys = {result.cell.key for result in fixed}
        kept = [result.cell for result in covered if result.cell.key not in fixed_keys]
        condition, when = _narrow_when(rule.when, kept, [result.cell for result in fixed])
    else:
        state = "needed"
    not_run = [result for result in covered or results if not result.tries]
    untested = [result.inactive_reason or result.untested_reason for result in not_run]
    if not trials:
        untested = ["it covers no cell here" if rule.enabled else "it is disabled"]
    records = [run.records[cell.key] for trial in trials for cell in trial.lifted]
    return AuditFinding(
        rule=rule,
        state=state,
        expired=is_expired(rule, run.today),
        cells=len(tested),
        tries=sum(result.tries for result in tested),
        failures=sum(len(result.reproduced) for result in tested),
        seconds=sum(attempt.seconds for record in records for attempt in record.attempts),
        untested=untested,
        condition=condition,
        when=when,
        unexpected=unexpected,
        cost=_workaround_cost(tested),
    )


def _cell_result(rule: Rule, trial: RuleTrial, run: Run) -> _CellResult:
    """Sort the tries of one cell into passes, expected failures and unexpected failures."""
    result = _CellResult(trial.cell, trial.inactive_reason)
    # A skip or workaround with no `error` or `kind` covers every failure, including a hang.
    matches_any = rule.action in ("skip", "workaround") and not (rule.error or rule.kind)
    for cell in trial.lifted:
        judgement = run.judgement(run.records[cell.key])
        verdict, attempt, cause = judgement.verdict, judgement.attempt, judgement.cause
        if attempt is None or verdict in ("error", "skipped") or attempt.ending == "skipped":
            result.untested_reason = judgement.reason
        elif (status := rule_status(trial.probe, cell, attempt.facts, run.today)).state != "active":
            result.inactive_reason = f"it is dormant: {status.why}"
        elif cause is None or verdict == "flaky":
            result.passed.append(attempt)
        elif matches_any or matches_failure(trial.probe, cause, causes_of(attempt.tests)):
            result.reproduced.append(attempt)
        elif verdict == "xfailed":
            result.untested_reason = f"it fails earlier, with the error of rule {judgement.rules[0].name}"
        else:
            result.unexpected.append(UnexpectedFailure(trial.cell, cause, attempt))
    if run.cut_short and not result.reproduced and len(result.passed) < len(trial.lifted):
        result.passed, result.untested_reason = [], run.cut_short
    if trial.has_control:
        control = run.judgement(run.records[trial.cell.key])
        attempt, cause = control.attempt, control.cause
        if control.verdict in ("passed", "flaky", "xpassed"):
            result.control = attempt
        elif result.reproduced and control.verdict in ("failed", "timeout") and cause and attempt:
            result.unexpected.append(UnexpectedFailure(trial.cell, cause, attempt, with_workaround=True))
    return result


def _fixed_cells(tested: Sequence[_CellResult], failing: Sequence[_CellResult]) -> list[_CellResult]:
    """Return the cells that passed every try, and too often for luck to explain it."""
    tries = sum(result.tries for result in failing)
    pass_rate = sum(len(result.passed) for result in failing) / tries if tries else 0
    passing = [result for result in tested if not result.reproduced]
    return [result for result in passing if pass_rate ** len(result.passed) <= _MAX_LUCKY_PASS_CHANCE]


def _workaround_cost(tested: Sequence[_CellResult]) -> WorkaroundCost | None:
    passed = [(cell.control, cell.passed) for cell in tested if cell.control and cell.passed]
    failed = [(cell.control, cell.reproduced) for cell in tested if cell.control and cell.reproduced]
    if not (pairs := passed or failed):
        return None
    applied = statistics.fmean(control.seconds for control, _ in pairs)
    lifted = statistics.fmean(statistics.median(a.seconds for a in attempts) for _, attempts in pairs)
    return WorkaroundCost(applied, lifted, comparable=bool(passed))


def _narrow_when(when: When, kept: Sequence[Cell], fixed: Sequence[Cell]) -> tuple[str, When]:
    """Return a description of the `kept` cells, and the rule's `when` narrowed to match only them."""
    table = AxisIndex([*kept, *fixed])
    outside = table.to_bitset(fixed)
    condition = table.find_condition(kept, outside)
    text, added = str(condition), condition.when
    if condition.cells & outside:
        text = f"{len(kept):,} of its {len(kept) + len(fixed):,} cells"
        added = tuple(clause for cell in kept for clause in table.find_condition([cell], outside).when)
    clauses: list[Mapping[str, Any]] = []
    for old in when or ({},):
        on_config = {key: value for key, value in old.items() if not key.startswith("gpu.")}
        for new in added or ({},):
            cells = [cell for cell in kept if matches([on_config], cell.value) and matches([new], cell.value)]
            both = {key: _intersect(old[key], new[key], key, cells) for key in old.keys() & new.keys()}
            if cells and (clause := {**old, **new, **both}) not in clauses:
                clauses.append(clause)
    return text, tuple(clauses)


def _intersect(old: Any, new: Any, key: str, cells: Sequence[Cell]) -> Any:
    """Combine two conditions on one key into one. `cells` are the cells that meet both."""
    old_bounds, new_bounds = (
        parse_comparisons(value) if isinstance(value, str) else () for value in (old, new)
    )
    if old_bounds and new_bounds:
        # A new bound lies within the old range, so it replaces the old bound in the same direction.
        directions = {operator[0] for operator, _ in new_bounds}
        kept = [(operator, limit) for operator, limit in old_bounds if operator[0] not in directions]
        return ",".join(sorted((operator + limit for operator, limit in (*kept, *new_bounds)), reverse=True))
    if not (new_bounds or isinstance(new, list)):
        return new
    values = list({repr(cell.value(key)): cell.value(key) for cell in cells}.values())
    return values[0] if len(values) == 1 else values
