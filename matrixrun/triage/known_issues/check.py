"""Finds rules that match too many failures, have no effect, or have expired. It runs no cells."""

import datetime
import re
from collections.abc import Iterator
from pathlib import Path

from matrixrun.config.search_path import is_packaged
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.core.rule import Rule, is_regex
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.results.rule_status import is_expired, matches_cause
from matrixrun.triage.known_issues.inventory import Inventory, RuleCoverage, rule_key

_Problem = tuple[str, str]  # what is wrong with a rule, and a hint
_QUOTE_HINT = "quote part of the cause, as a run or `matrixrun diagnose LOG` prints it"
_EXIT_STATUS = re.compile(r"exited with status \d")
# An `error` that matches both of these is taken to match any failure.
_UNRELATED_CAUSES = (
    Cause(type="KeyError", message="'w'", kind="bug"),
    Cause(type="ZeroDivisionError", message="division by zero", kind="bug"),
)


def check_rules(inventory: Inventory, patterns: ErrorPatterns, today: datetime.date) -> list[ConfigError]:
    problems = [*inventory.errors, *inventory.typos]
    for raw in inventory.raw_rules:
        if (reason := raw.fields.get("reason")) and reason.comment:
            problem = f"rule {raw.name} has a reason that YAML cuts at {reason.comment[:40]!r}"
            problems.append(ConfigError(reason.where, problem, "put the reason in quotes"))
    for coverage in inventory.rules:
        rule = coverage.rule
        # Packaged rules are checked only with the packaged suites, because users cannot edit them.
        if inventory.packaged or not is_packaged(rule.origin):
            found = [*_check_fields(rule, patterns, today), *_check_cells(coverage, inventory, today)]
            problems += [ConfigError(rule.origin, f"rule {rule.name} {text}", hint) for text, hint in found]
    return problems


def _check_fields(rule: Rule, patterns: ErrorPatterns, today: datetime.date) -> Iterator[_Problem]:
    if is_expired(rule, today):
        yield f"expired on {rule.expires}", "remove it, or audit it and set a new date"
    if rule.error is None:
        if rule.action in ("xfail", "flaky") and rule.kind != "hang":
            yield "has no `error`, so it would hide a new bug", _QUOTE_HINT
    # The exit status is a valid `error`: a program that prints nothing has no better cause.
    elif patterns.matches_only_wrappers(rule.error) and not _EXIT_STATUS.search(rule.error):
        yield f"has only a wrapper exception as its `error`: {rule.error}", _QUOTE_HINT
    elif all(matches_cause(rule, cause) for cause in _UNRELATED_CAUSES):
        yield f"has an `error` that matches any failure: {rule.error}", _QUOTE_HINT


def _check_cells(coverage: RuleCoverage, inventory: Inventory, today: datetime.date) -> Iterator[_Problem]:
    """Yield a problem if the rule has no effect on any cell."""
    rule = coverage.rule
    if not coverage.cells:
        # A shared rule may be for a suite that was not read, and a packaged one for users' suites.
        in_shared_file = "known_issues" in Path(rule.origin).parts
        if rule.enabled and (not in_shared_file or (inventory.complete and not inventory.packaged)):
            yield "matches no cell", "correct its `when`, or remove it"
        return
    if rule.action == "workaround" and not any(cell.patches.get(rule.name) for cell in coverage.cells):
        yield "changes no cell", "its values are already set, or axes override those keys"
    shadowed_by: dict[str, None] = {}
    for cell in coverage.cells:
        if (other := _shadowing_rule(rule, cell, today)) is None:
            return
        shadowed_by[f"{other.name} ({other.origin})"] = None
    names = " and ".join(shadowed_by)
    yield f"is shadowed by {names}, and never takes effect", "remove one, or narrow the other"


def _shadowing_rule(rule: Rule, cell: Cell, today: datetime.date) -> Rule | None:
    position = list(map(rule_key, cell.rules)).index(rule_key(rule))
    rule = cell.rules[position]  # interpolated for this cell
    for index, other in enumerate(cell.rules):
        wins = index != position and _takes_precedence(other, rule, is_earlier=index < position)
        if wins and _is_active_wherever(other, rule, today):
            return other
    return None


def _is_active_wherever(other: Rule, rule: Rule, today: datetime.date) -> bool:
    """Whether `other` is active on every node where `rule` is."""
    depends_on_gpu = any(key.startswith("gpu.") for clause in other.when for key in clause)
    if is_expired(other, today) or (depends_on_gpu and other.when != rule.when):
        return False
    return other.versions.items() <= rule.versions.items()


def _takes_precedence(other: Rule, rule: Rule, is_earlier: bool) -> bool:
    match other.action, rule.action:
        case "skip", action:
            return is_earlier or action != "skip"
        case "workaround", "workaround":
            return is_earlier and rule.set.keys() <= other.set.keys()
        case "xfail", "flaky":
            return _matches_superset(other, rule)
        case ("xfail", "xfail") | ("flaky", "flaky"):
            return is_earlier and _matches_superset(other, rule)
    return False


def _matches_superset(other: Rule, rule: Rule) -> bool:
    """Whether `other` matches every failure that `rule` matches."""
    # A rule without `kind` matches every kind but a hang.
    if other.kind != rule.kind and (other.kind or rule.kind == "hang"):
        return False
    if other.error in (None, rule.error):
        return True
    # A pattern that matches a text matches every message containing it, unless it has anchors or lookarounds.
    is_anchored = re.search(r"^/.*(?:[$^]|\(\?|\\[AZbB])", other.error or "")
    if rule.error is None or is_regex(rule.error) or is_anchored:
        return False
    return matches_cause(other, Cause(type="", message=rule.error, kind=rule.kind or "bug"))
