"""Whether a rule applies to a cell here and today, and whether a cause is the one that it names."""

import datetime
import re
from dataclasses import dataclass
from typing import Any, Literal

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from matrixrun.cause.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.events import CellSkipped
from matrixrun.core.machine import Facts
from matrixrun.core.rule import Action, Rule
from matrixrun.core.when import UNKNOWN, matches

State = Literal["active", "unknown", "dormant", "expired"]
CHANGES_NOTHING = "changes nothing, since the cell has its own values for those keys"


@dataclass(frozen=True)
class Standing:
    rule: Rule
    state: State
    why: str = ""


def standings(cell: Cell, facts: Facts, today: datetime.date) -> list[Standing]:
    return [standing(rule, cell, facts, today) for rule in cell.rules]


def active(found: list[Standing], action: Action) -> list[Rule]:
    return [each.rule for each in found if each.state == "active" and each.rule.action == action]


def skip_of(cell: Cell, found: list[Standing]) -> CellSkipped | None:
    rule = next(iter(active(found, "skip")), None)
    return CellSkipped(cell=cell.key, reason=str(rule), rule=rule.name) if rule else None


def workarounds_of(cell: Cell, found: list[Standing], also: State = "active") -> tuple[str, ...]:
    """The names of those that apply. One whose keys are pinned by axes or overrides changes nothing."""
    return tuple(e.rule.name for e in found if e.state in ("active", also) and cell.patches.get(e.rule.name))


def overruled(cell: Cell, found: list[Standing]) -> list[Rule]:
    return [rule for rule in active(found, "workaround") if not cell.patches.get(rule.name)]


def standing(rule: Rule, cell: Cell, facts: Facts, today: datetime.date) -> Standing:
    if is_expired(rule, today):
        return Standing(rule, "expired", f"it expired on {rule.expires}")
    hardware = matches(rule.when, lambda key: _value(key, cell, facts))
    if hardware is False:
        gpu = facts.gpu.name if facts.gpu and facts.gpu.name else "no GPU"
        return Standing(rule, "dormant", f"it is for other hardware than {gpu}")
    if rule.versions and facts.versions is None:
        return Standing(
            rule, "unknown", f"it depends on the version of {', '.join(rule.versions)} on the node"
        )
    for package, specifier in rule.versions.items():
        version = (facts.versions or {}).get(canonicalize_name(package))
        if version is None:
            return Standing(rule, "dormant", f"{package} is not installed")
        if not _release_in(version, specifier):
            return Standing(rule, "dormant", f"{package} is {version}, not {specifier}")
    if hardware is None:
        return Standing(rule, "unknown", "it depends on the GPU that the cell gets")
    return Standing(rule, "active")


def is_expired(rule: Rule, today: datetime.date) -> bool:
    return rule.expires is not None and today > datetime.date.fromisoformat(rule.expires)


def names(rule: Rule, cause: Cause) -> bool:
    """Whether this is the failure that the rule is about."""
    if cause.kind != (rule.kind or cause.kind) or (cause.kind == "hang" and rule.kind is None):
        return False
    if rule.error is None:
        return True
    texts = (f"{cause.type}: {cause.message}", cause.code or "")
    if is_regex(rule.error):
        return any(re.search(rule.error[1:-1], text) for text in texts)
    # YAML folds long lines and engines wrap theirs, so runs of white space count as one space.
    return any(" ".join(rule.error.split()) in " ".join(text.split()) for text in texts)


def is_regex(error: str) -> bool:
    return len(error) > 2 and error[0] == error[-1] == "/"


def expectation(rule: Rule) -> str:
    kind = f"kind {rule.kind}" if rule.kind else None
    return ", ".join(filter(None, (rule.error, kind))) or "any failure but a hang"


def _value(key: str, cell: Cell, facts: Facts) -> Any:
    if not key.startswith("gpu."):
        return cell.value(key)
    return getattr(facts.gpu, key.removeprefix("gpu."), None) if facts.placed else UNKNOWN


def _release_in(version: str, specifier: str) -> bool:
    try:
        return Version(version).base_version in SpecifierSet(specifier)
    except InvalidVersion:
        return False
