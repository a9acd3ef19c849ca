"""Reads rules, and applies overrides to their fields."""

import datetime
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from matrixrun.config.conditions import dotted_items, read_when
from matrixrun.config.layer import Assignment, Layer, read_layer
from matrixrun.config.project_keys import NO_PROJECT_KEYS, ProjectKeys
from matrixrun.config.search_path import IS_INSTALLED, PACKAGED_DIR, is_packaged
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import BOOLEAN, TEXT, check_fields, choice
from matrixrun.core.cause import KINDS
from matrixrun.core.cell import UNSET
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.rule import Action, Rule, is_regex

FIELDS = {
    "issue": "`owner/repo#N`, `vllm#N`, `ray#N`, a URL, or the path of a page in the repository.",
    "reason": "Why the rule exists.",
    "when": "The cells that it covers. Unset: all.",
    "versions": "PEP 440 specifiers on packages in the cell's environment.",
    "error": "Text, or `/regex/`, that the cause must match.",
    "kind": "The kind that the cause must have.",
    "action": "`xfail`, `skip`, `flaky` or `workaround`.",
    "set": "What a workaround changes.",
    "strict": "Whether an xfail cell that passes fails the run.",
    "expires": "The last day on which the rule applies.",
    "enabled": "Whether the rule applies at all.",
}
_REPOSITORIES = {"vllm": "vllm-project/vllm", "ray": "ray-project/ray"}
_ISSUE_HINT = "write owner/repo#123, vllm#123, ray#123, a URL, or the path of a page such as docs/bug.md"


@dataclass(frozen=True)
class RawRule:
    """A rule whose fields have not been read yet, so that overrides can still change them."""

    name: str
    where: str
    fields: Mapping[str, SourceValue]


@dataclass(frozen=True)
class ParsedRule:
    """A validated rule, with its `set` as a layer that is ready to apply."""

    rule: Rule
    layer: Layer


def read_raw_rules(entries: Mapping[str, SourceValue]) -> tuple[list[RawRule], list[Assignment]]:
    """Read a `known_issues` mapping: the rules that it defines, and its changes to other rules."""
    by_name: dict[str, RawRule] = {}
    for key, node in entries.items():
        name, _, field = key.partition(".")
        if not re.fullmatch(r"[^\s.=,]+", name) or (field and field.partition(".")[0] not in FIELDS):
            if field and not isinstance(node.value, dict):
                node.fail(f"rule {name} has no field {field!r}", spelling_hint(field, FIELDS))
            node.fail(f"{key!r} cannot be a rule's name", "use letters, digits, _ and -")
        if name in FIELDS and not field and not isinstance(node.value, dict):
            hint = "indent the fields under a name"
            node.fail(f"{name!r} is a field of a rule, but the rule has no name", hint)
        raw = by_name.setdefault(name, RawRule(name, node.where, {}))
        fields = {field: node} if field else node.entries(f"rule {name}")
        if not fields:
            node.fail(f"rule {name} is empty", "give it an issue and a reason, or remove it")
        for duplicate in fields.keys() & raw.fields.keys():
            hint = f"it is also at {raw.fields[duplicate].where}"
            fields[duplicate].fail(f"{name}.{duplicate} is written twice", hint)
        by_name[name] = replace(raw, fields={**raw.fields, **fields})
    raw_rules, changes = [], []
    for name, raw in by_name.items():
        paths = [(("known_issues", name, *key.split(".")), node) for key, node in raw.fields.items()]
        assignments = [Assignment(".".join(path), path, None, node) for path, node in paths]
        if "issue" in raw.fields:  # The fields are applied as changes, which nests their dotted keys.
            raw_rules.append(apply_rule_changes([replace(raw, fields={})], assignments)[0])
        else:
            changes += assignments
    return raw_rules, changes


def apply_rule_changes(raw_rules: Iterable[RawRule], changes: Iterable[Assignment]) -> list[RawRule]:
    """Apply changes to the fields of rules. A change to an unknown name starts a new rule."""
    found = {raw.name: raw for raw in raw_rules}
    for change in changes:
        if len(change.path) < 3:
            hint = "write known_issues.NAME.enabled=false"
            change.node.fail(f"{change.key} needs a rule and a field", hint)
        _, name, field, *inner = change.path
        raw = found.get(name) or RawRule(name, change.node.where, {})
        node = change.node
        if inner:  # A change such as `when.parallel.tp` sets that key in each of the field's mappings.
            before = raw.fields.get(field, SourceValue(None, node.where))
            items = []
            for mapping in before.items() or [before]:
                entries = dict(dotted_items(mapping.entries(field)))
                items.append(SourceValue({**entries, ".".join(inner): node}, mapping.where))
            node = SourceValue(items, before.where) if isinstance(before.value, list) else items[0]
        found[name] = replace(raw, fields={**raw.fields, field: node})
    return list(found.values())


def read_rule(
    raw: RawRule, is_axis: Callable[[str], bool], project: ProjectKeys = NO_PROJECT_KEYS
) -> ParsedRule:
    """Validate a rule's fields. `is_axis` recognises the paired axes that `when` may name."""
    what = f"rule {raw.name}"
    check_fields(raw.fields, list(FIELDS), what)
    fields = {name: node for name, node in raw.fields.items() if node.value is not None}
    for name in ("issue", "reason"):
        if name not in fields or not TEXT.read(fields[name], name).strip():
            hint = _ISSUE_HINT if name == "issue" else "say in a sentence what goes wrong"
            raise ConfigError(raw.where, f"{what} has no {name}", hint)
    layer = read_layer(fields["set"].entries("set"), project) if "set" in fields else Layer()
    readers: dict[str, Callable[[SourceValue, str], Any]] = {
        "issue": lambda node, name: TEXT.read(node, name).strip(),
        "reason": lambda node, name: " ".join(TEXT.read(node, name).split()),
        "when": lambda node, _: read_when(node, lambda name: name in project or is_axis(name), hardware=True),
        "versions": _read_versions,
        "error": _read_error,
        "kind": choice(*KINDS).read,
        "action": choice(*get_args(Action)).read,
        "set": lambda *_: {assignment.key: assignment.written for assignment in layer},
        "strict": BOOLEAN.read,
        "expires": _read_date,
        "enabled": BOOLEAN.read,
    }
    values = {name: readers[name](node, name) for name, node in fields.items()}
    rule = Rule(name=raw.name, origin=raw.where, link=_issue_link(fields["issue"]), **values)
    _check_workaround(rule, raw, layer)
    return ParsedRule(rule, layer)


def _check_workaround(rule: Rule, raw: RawRule, layer: Layer) -> None:
    if rule.action == "workaround" and not rule.set:
        raise ConfigError(raw.where, f"workaround {rule.name} has no `set`", "say which keys it changes")
    if rule.set and "action" not in raw.fields:
        raw.fields["set"].fail("`set` is for workarounds", "add `action: workaround`")
    for assignment in layer.require_cell_keys("in a workaround"):
        sets_value = assignment in layer.values and assignment.value is not UNSET
        if not sets_value or "." in assignment.path[-1]:  # `Rule.set` cannot name a key that contains a dot.
            hint = "give values to the cell's own keys"
            assignment.node.fail(f"a workaround cannot change {assignment.key} this way", hint)


def _issue_link(node: SourceValue) -> str:
    """Return the URL or the path that an `issue` refers to."""
    issue: str = node.value.strip()
    if re.fullmatch(r"(?!javascript|data|vbscript)[a-z][a-z0-9+.-]*://\S+", issue, re.IGNORECASE):
        return issue
    if found := re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?) ?#(\d+)", issue):
        repository = _REPOSITORIES.get(found[1].lower(), found[1])
        if "/" in repository and not repository.endswith(".md"):
            return f"https://github.com/{repository}/issues/{found[2]}"
    if re.fullmatch(r"(?:www\.)?(?:github|gitlab)\.com/\S+", issue):
        return f"https://{issue}"
    if not re.fullmatch(r"[\w./ -]+\.(?:md|rst|txt|html|adoc)(?:#[\w-]+)?", issue):
        node.fail(f"{issue!r} does not name an issue", _ISSUE_HINT)
    # The pages of the packaged rules are installed with them, and are not in the user's repository.
    return str(PACKAGED_DIR / issue) if IS_INSTALLED and is_packaged(node.where) else issue


def _read_versions(node: SourceValue, what: str) -> dict[str, str]:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    found = {}
    for package, value in node.entries(what).items():
        text = ",".join(TEXT.read(item, f"the version of {package}").strip() for item in value.items())
        # A plain 2.8 means that release and its patch releases.
        if re.fullmatch(r"\d+(\.\d+)*", text):
            text += ".*" if text.count(".") < 2 else ""
        found[package] = f"=={text}" if text[:1].isdigit() else text
        try:
            valid = len(SpecifierSet(found[package])) > 0
        except InvalidSpecifier:
            valid = False
        if not valid:
            hint = 'write it in quotes, as in "<2.8" or ">=0.9,<0.10"'
            value.fail(f"{text!r} is not a version specifier", hint)
    return found


def _read_error(node: SourceValue, what: str) -> str:
    if isinstance(node.value, dict):
        node.fail("error must be text, but YAML read its colon as a mapping", "put the value in quotes")
    text: str = TEXT.read(node, what).strip()
    if not text:
        node.fail("error is empty, so it would match any failure", "remove it, or quote part of the message")
    if is_regex(text):
        try:
            re.compile(text[1:-1])
        except (re.error, RecursionError, OverflowError) as error:
            hint = "without the slashes it is plain text"
            node.fail(f"error is not a valid regular expression: {error}", hint)
    return text


def _read_date(node: SourceValue, what: str) -> str:
    text = TEXT.read(node, what).strip()
    found = re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ]00:00(?::00)?Z?)?", text)
    try:
        return datetime.date(*map(int, found.groups() if found else (0, 0, 0))).isoformat()
    except ValueError:
        node.fail(f"{what} must be a date as year-month-day, such as 2027-03-31, not {node.display}")
