"""What the runs of a rule's cells, with the rule lifted, say about the rule."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matrixrun.cause.cause import Cause
from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import Cell
from matrixrun.core.rule import Rule
from matrixrun.core.when import comparisons, matches
from matrixrun.judge.run import Run
from matrixrun.judge.separation import Table, When
from matrixrun.judge.standing import is_expired, names, standing

State = Literal["needed", "unneeded", "narrower", "different", "untested"]
# The most chance that a cell escaped a race by luck, at the rate at which it strikes the others.
_MOST_LUCK = 0.01


@dataclass(frozen=True)
class Trial:
    """A covered cell, and its copies without the rule. `idle` says why the rule does not bear on it here."""

    cell: Cell
    probe: Rule
    lifted: tuple[Cell, ...] = ()
    has_control: bool = False
    idle: str | None = None


@dataclass(frozen=True)
class Cost:
    """Mean seconds of a cell with a workaround, and without. `comparable` if it passed both ways."""

    applied: float
    lifted: float
    comparable: bool


@dataclass(frozen=True, kw_only=True)
class Finding:
    """`tries` passed or failed, and `failures` of them failed as the rule says. `untested` has reasons."""

    rule: Rule
    state: State
    expired: bool
    cells: int
    tries: int
    failures: int
    seconds: float
    untested: Sequence[str]
    condition: str | None = None
    when: When | None = None
    other: "Surprise | None" = None
    cost: Cost | None = None

    @property
    def should_change(self) -> bool:
        return self.expired or self.state in ("unneeded", "narrower", "different")


@dataclass(frozen=True)
class Surprise:
    """A failure that no rule names. `in_force` if the cell had the workaround."""

    cell: Cell
    cause: Cause
    attempt: Attempt
    in_force: bool = False


@dataclass
class _Evidence:
    cell: Cell
    idle: str | None
    passed: list[Attempt] = field(default_factory=list)
    struck: list[Attempt] = field(default_factory=list)
    surprises: list[Surprise] = field(default_factory=list)
    obstacle: str = "a filter left it out"
    control: Attempt | None = None

    @property
    def tries(self) -> int:
        return len(self.passed) + len(self.struck) + sum(not each.in_force for each in self.surprises)


def finding_of(rule: Rule, trials: Sequence[Trial], run: Run) -> Finding:
    seen = [_evidence(rule, trial, run) for trial in trials]
    covered = [each for each in seen if each.tries or not each.idle]
    tested = [each for each in covered if each.tries]
    struck = [each for each in tested if each.struck]
    surprise = next((one for each in tested for one in each.surprises), None)
    cleared = _cleared(tested, struck)
    condition, when = None, None
    state: State
    if not tested:
        state = "untested"
    elif surprise:
        state = "different"
    elif len(cleared) == len(covered):
        state = "unneeded"
    elif cleared:
        state = "narrower"
        gone = {each.cell.key for each in cleared}
        kept = [each.cell for each in covered if each.cell.key not in gone]
        condition, when = _narrowed(rule.when, kept, [each.cell for each in cleared])
    else:
        state = "needed"
    untested = [each.idle or each.obstacle for each in (covered or seen) if not each.tries]
    if not trials:
        untested = ["it covers no cell here" if rule.enabled else "it is disabled"]
    return Finding(
        rule=rule,
        state=state,
        expired=is_expired(rule, run.today),
        cells=len(tested),
        tries=sum(each.tries for each in tested),
        failures=sum(len(each.struck) for each in tested),
        seconds=sum(a.seconds for t in trials for c in t.lifted for a in run.records[c.key].attempts),
        untested=untested,
        condition=condition,
        when=when,
        other=surprise,
        cost=_cost(tested),
    )


def _evidence(rule: Rule, trial: Trial, run: Run) -> _Evidence:
    found = _Evidence(trial.cell, trial.idle)
    # A skip or a workaround that names no failure is there for any, a hang included.
    takes_any = rule.action in ("skip", "workaround") and not (rule.error or rule.kind)
    for cell in trial.lifted:
        judgement = run.judgement(run.records[cell.key])
        verdict, attempt, cause = judgement.verdict, judgement.attempt, judgement.cause
        if attempt is None or verdict in ("error", "skipped"):
            found.obstacle = judgement.reason
        elif (on_node := standing(trial.probe, cell, attempt.facts, run.today)).state != "active":
            found.idle = f"it is dormant: {on_node.why}"
        elif cause is None or verdict == "flaky":
            found.passed.append(attempt)
        elif takes_any or names(trial.probe, cause):
            found.struck.append(attempt)
        elif verdict == "xfailed":
            found.obstacle = f"it fails first as rule {judgement.rules[0].name} expects"
        else:
            found.surprises.append(Surprise(trial.cell, cause, attempt))
    if run.cut_short and not found.struck and len(found.passed) < len(trial.lifted):
        found.passed, found.obstacle = [], run.cut_short
    if trial.has_control:
        control = run.judgement(run.records[trial.cell.key])
        if control.verdict in ("passed", "flaky", "xpassed"):
            found.control = control.attempt
        elif found.struck and control.verdict in ("failed", "timeout") and control.cause and control.attempt:
            found.surprises.append(Surprise(trial.cell, control.cause, control.attempt, in_force=True))
    return found


def _cleared(tested: Sequence[_Evidence], struck: Sequence[_Evidence]) -> list[_Evidence]:
    """The cells that passed, and too often for it to be luck."""
    escapes = sum(len(each.passed) for each in struck) / sum(each.tries for each in struck) if struck else 0
    return [each for each in tested if not each.struck and escapes ** len(each.passed) <= _MOST_LUCK]


def _cost(tested: Sequence[_Evidence]) -> Cost | None:
    both = [(each.control, each.passed) for each in tested if each.control and each.passed]
    pairs = both or [(each.control, each.struck) for each in tested if each.control and each.struck]
    if not pairs:
        return None
    applied = statistics.fmean(control.seconds for control, _ in pairs)
    lifted = statistics.fmean(statistics.median(a.seconds for a in attempts) for _, attempts in pairs)
    return Cost(applied, lifted, bool(both))


def _narrowed(when: When, kept: Sequence[Cell], cleared: Sequence[Cell]) -> tuple[str, When]:
    """The words for the cells that are kept, and the rule's `when` with that condition added."""
    table = Table([*kept, *cleared])
    outside = table.set_of(cleared)
    condition = table.separate(kept, outside)
    text, added = str(condition), condition.when
    if condition.cells & outside:
        text = f"{len(kept):,} of its {len(kept) + len(cleared):,} cells"
        added = tuple(clause for cell in kept for clause in table.separate([cell], outside).when)
    clauses: list[Mapping[str, Any]] = []
    for old in when or ({},):
        for new in added or ({},):
            cells = [
                cell for cell in kept if matches([_on_config(old)], cell.value) and matches([new], cell.value)
            ]
            both = {key: _both(old[key], new[key], key, cells) for key in old.keys() & new.keys()}
            if cells and (clause := {**old, **new, **both}) not in clauses:
                clauses.append(clause)
    return text, tuple(clauses)


def _on_config(clause: Mapping[str, Any]) -> Mapping[str, Any]:
    return {key: value for key, value in clause.items() if not key.startswith("gpu.")}


def _both(old: Any, new: Any, key: str, cells: Sequence[Cell]) -> Any:
    """The values that two conditions on one key both take. `cells` are those that meet both."""
    before, after = (comparisons(each) if isinstance(each, str) else () for each in (old, new))
    if before and after:
        # The new bounds lie between values that the old ones took, so on their side they are the tighter.
        sides = {sign[0] for sign, _ in after}
        return ",".join(
            sorted((a + b for a, b in (*(e for e in before if e[0][0] not in sides), *after)), reverse=True)
        )
    if not (after or isinstance(new, list)):
        return new
    values = list({repr(cell.value(key)): cell.value(key) for cell in cells}.values())
    return values[0] if len(values) == 1 else values
