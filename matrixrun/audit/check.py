"""Finds the rules that hide too much, do nothing, or have outlived their date."""

import datetime
import re
from collections.abc import Iterator
from pathlib import Path

from matrixrun.audit.survey import Coverage, Survey, identity
from matrixrun.cause.cause import Cause
from matrixrun.cause.patterns import Patterns
from matrixrun.config.search import PACKAGED
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.core.rule import Rule
from matrixrun.judge.standing import is_expired, is_regex, names

_EXPECT_A_FAILURE = ("xfail", "flaky")
_WHAT_TO_QUOTE = "quote part of the cause, as a run or `matrixrun diagnose LOG` prints it"
_A_STATUS = re.compile(r"exited with status \d")
_UNRELATED = (
    Cause(type="KeyError", message="'w'", kind="bug"),
    Cause(type="ZeroDivisionError", message="division by zero", kind="bug"),
)


def findings(survey: Survey, patterns: Patterns, today: datetime.date) -> list[ConfigError]:
    found = [*survey.errors, *survey.misspelt]
    for draft in survey.drafts:
        if (reason := draft.fields.get("reason")) and reason.comment:
            problem = f"rule {draft.name} has a reason that YAML cuts at {reason.comment[:40]!r}"
            found.append(ConfigError(reason.where, problem, "put the reason in quotes"))
    for coverage in survey.rules:
        rule = coverage.rule
        # A user can edit neither a packaged rule nor its date, and may ask for a file of which few apply.
        if survey.packaged or not _is_packaged(rule):
            faults = [*_of_fields(rule, patterns, today), *_of_cells(coverage, survey, today)]
            found += [ConfigError(rule.origin, f"rule {rule.name} {what}", hint) for what, hint in faults]
    return found


def _of_fields(rule: Rule, patterns: Patterns, today: datetime.date) -> Iterator[tuple[str, str]]:
    if is_expired(rule, today):
        yield f"expired on {rule.expires}", "remove it, or audit it and set a new date"
    if rule.action in _EXPECT_A_FAILURE and rule.error is None and rule.kind != "hang":
        yield "has no `error`, so it would hide a new bug", _WHAT_TO_QUOTE
    # A program that fails in silence has no better cause than its status.
    if rule.error is not None and patterns.is_wrapper(rule.error) and not _A_STATUS.search(rule.error):
        yield f"has a mere wrapper as its `error`: {rule.error}", _WHAT_TO_QUOTE
    elif rule.error is not None and all(names(rule, cause) for cause in _UNRELATED):
        yield f"has an `error` that matches any failure: {rule.error}", _WHAT_TO_QUOTE


def _of_cells(coverage: Coverage, survey: Survey, today: datetime.date) -> Iterator[tuple[str, str]]:
    rule = coverage.rule
    if not coverage.cells:
        # A shared rule may be for a suite that was not read, and a packaged one for users' suites.
        is_shared = "known_issues" in Path(rule.origin).parts
        if rule.enabled and (not is_shared or (survey.whole and not survey.packaged)):
            yield "matches no cell", "correct its `when`, or remove it"
        return
    if rule.action == "workaround" and not any(cell.patches.get(rule.name) for cell in coverage.cells):
        yield "changes no cell", "its values are set already, or an axis has those keys, and axes win"
    shadows: dict[str, None] = {}
    for cell in coverage.cells:
        if (shadow := _shadow(rule, cell, today)) is None:
            return
        shadows[f"{shadow.name} ({shadow.origin})"] = None
    yield f"is shadowed by {' and '.join(shadows)}, and never takes effect", "remove one, or narrow the other"


def _shadow(rule: Rule, cell: Cell, today: datetime.date) -> Rule | None:
    place = list(map(identity, cell.rules)).index(identity(rule))
    own = cell.rules[place]
    for index, other in enumerate(cell.rules):
        if index != place and _always_with(other, own, today) and _wins(other, own, index < place):
            return other
    return None


def _always_with(other: Rule, rule: Rule, today: datetime.date) -> bool:
    """Whether `other` is in force on any node where `rule` is."""
    hardware = any(key.startswith("gpu.") for clause in other.when for key in clause)
    return (
        not is_expired(other, today)
        and other.versions.items() <= rule.versions.items()
        and (not hardware or other.when == rule.when)
    )


def _wins(other: Rule, rule: Rule, is_earlier: bool) -> bool:
    match other.action, rule.action:
        case "skip", action:
            return is_earlier or action != "skip"
        case "workaround", "workaround":
            return is_earlier and rule.set.keys() <= other.set.keys()
        case "xfail", "flaky":
            return _names_all_of(other, rule)
        case ("xfail", "xfail") | ("flaky", "flaky"):
            return is_earlier and _names_all_of(other, rule)
    return False


def _names_all_of(other: Rule, rule: Rule) -> bool:
    if other.kind != rule.kind and (other.kind or rule.kind == "hang"):
        return False
    if other.error in (None, rule.error):
        return True
    # Only plain text stands for all that it matches, and only to a pattern that looks no further than it.
    if (
        rule.error is None
        or is_regex(rule.error)
        or re.search(r"^/.*(?:[$^]|\(\?|\\[AZbB])", other.error or "")
    ):
        return False
    return names(other, Cause(type="", message=rule.error, kind=rule.kind or "bug"))


def _is_packaged(rule: Rule) -> bool:
    return any(Path(rule.origin).absolute().is_relative_to(PACKAGED / each) for each in ("conf", "suites"))
