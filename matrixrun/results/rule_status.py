"""Decides whether a rule applies to a cell, given the date, GPU and versions, and if it matches a cause."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.events import CellSkipped
from matrixrun.core.machine import Facts
from matrixrun.core.pytest_result import SEVERAL_FAILURES
from matrixrun.core.rule import Action, Rule, RuleResult, State, is_regex
from matrixrun.core.when import UNKNOWN, matches

NO_EFFECT_MESSAGE = "changes nothing, since the cell has its own values for those keys"


@dataclass(frozen=True)
class RuleStatus:
    """Whether a rule applies to one cell, and why not if it does not."""

    rule: Rule
    state: State
    why: str = ""


def rule_statuses(cell: Cell, facts: Facts, today: datetime.date) -> list[RuleStatus]:
    return [rule_status(rule, cell, facts, today) for rule in cell.rules]


def evaluate_rules(
    cell: Cell, facts: Facts, cause: Cause | None, today: datetime.date, errors: Sequence[Cause] = ()
) -> tuple[RuleResult, ...]:
    """Evaluate the cell's rules for the record of an attempt or a comparison. Pass unmasked values."""
    return tuple(
        RuleResult(
            rule=status.rule.name,
            state=status.state,
            why=status.why,
            matched=cause is not None and matches_failure(status.rule, cause, errors),
        )
        for status in rule_statuses(cell, facts, today)
    )


def recorded_statuses(cell: Cell, attempt: Attempt, today: datetime.date) -> list[RuleStatus]:
    """Return the statuses that the attempt recorded. Older journals have none, so they are computed."""
    if not attempt.rule_results:
        return rule_statuses(cell, attempt.facts, today)
    rules = {rule.name: rule for rule in cell.rules}
    return [RuleStatus(rules[result.rule], result.state, result.why) for result in attempt.rule_results]


def recorded_match(rule: Rule, failure: Attempt) -> bool:
    """Whether the rule matched the failure's cause. Older journals have no record, so it is computed."""
    if not failure.rule_results:
        return failure.cause is not None and matches_cause(rule, failure.cause)
    return any(result.matched for result in failure.rule_results if result.rule == rule.name)


def active_rules(statuses: list[RuleStatus], action: Action) -> list[Rule]:
    return [status.rule for status in statuses if status.state == "active" and status.rule.action == action]


def find_skip(cell: Cell, statuses: list[RuleStatus]) -> CellSkipped | None:
    """Return the skip event for the first active skip rule, if there is one."""
    rule = next(iter(active_rules(statuses, "skip")), None)
    return CellSkipped(cell=cell.key, reason=str(rule), rule=rule.name) if rule else None


def active_workarounds(cell: Cell, statuses: list[RuleStatus], also: State = "active") -> tuple[str, ...]:
    """Return the names of the workarounds that change the config and are active, or in the state `also`."""
    applicable = (status.rule.name for status in statuses if status.state in ("active", also))
    return tuple(name for name in applicable if cell.patches.get(name))


def overruled_rules(cell: Cell, statuses: list[RuleStatus]) -> list[Rule]:
    """Return the active workarounds that have no effect, because axes or overrides set the same keys."""
    return [rule for rule in active_rules(statuses, "workaround") if not cell.patches.get(rule.name)]


def rule_status(rule: Rule, cell: Cell, facts: Facts, today: datetime.date) -> RuleStatus:
    if is_expired(rule, today):
        return RuleStatus(rule, "expired", f"it expired on {rule.expires}")
    hardware_matches = matches(rule.when, lambda key: _condition_value(key, cell, facts))
    if hardware_matches is False:
        gpu = facts.gpu.name if facts.gpu and facts.gpu.name else "no GPU"
        return RuleStatus(rule, "dormant", f"it is for other hardware than {gpu}")
    if rule.versions and facts.versions is None:
        return RuleStatus(
            rule, "unknown", f"it depends on the version of {', '.join(rule.versions)} on the node"
        )
    for package, specifier in rule.versions.items():
        version = (facts.versions or {}).get(canonicalize_name(package))
        if version is None:
            return RuleStatus(rule, "dormant", f"{package} is not installed")
        if not _release_matches(version, specifier):
            return RuleStatus(rule, "dormant", f"{package} is {version}, not {specifier}")
    if hardware_matches is None:
        return RuleStatus(rule, "unknown", "it depends on the GPU that the cell gets")
    return RuleStatus(rule, "active")


def is_expired(rule: Rule, today: datetime.date) -> bool:
    return rule.expires is not None and today > datetime.date.fromisoformat(rule.expires)


def matches_failure(rule: Rule, cause: Cause, errors: Sequence[Cause]) -> bool:
    """Whether the rule matches an attempt's cause, and also each of the `errors` of its tests."""
    if cause.type != SEVERAL_FAILURES or not errors:
        return all(matches_cause(rule, each) for each in (cause, *errors))
    if SEVERAL_FAILURES in (rule.error or ""):
        return matches_cause(rule, cause)
    return all(matches_cause(rule, each) for each in errors)


def matches_cause(rule: Rule, cause: Cause) -> bool:
    """Whether the cause matches the rule's `error` and `kind`. A hang matches only `kind: hang`."""
    if cause.kind != (rule.kind or cause.kind) or (cause.kind == "hang" and rule.kind is None):
        return False
    if rule.error is None:
        return True
    texts = (f"{cause.type}: {cause.message}", cause.code or "")
    if is_regex(rule.error):
        return any(re.search(rule.error[1:-1], text) for text in texts)
    # YAML folds long lines and engines wrap theirs, so any run of white space counts as one space.
    return any(" ".join(rule.error.split()) in " ".join(text.split()) for text in texts)


def describe_expected_error(rule: Rule) -> str:
    """Describe the failure that the rule expects."""
    kind = f"kind {rule.kind}" if rule.kind else None
    return ", ".join(filter(None, (rule.error, kind))) or "any failure but a hang"


def _condition_value(key: str, cell: Cell, facts: Facts) -> Any:
    if not key.startswith("gpu."):
        return cell.value(key)
    return getattr(facts.gpu, key.removeprefix("gpu."), None) if facts.placed else UNKNOWN


def _release_matches(version: str, specifier: str) -> bool:
    """Compare by release number only, so that 2.8.0rc1 and 2.8.0+cu126 both count as 2.8.0."""
    try:
        return Version(version).base_version in SpecifierSet(specifier)
    except InvalidVersion:
        return False
