"""Reads a suite, merged with the files that it extends and with the project's rules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from matrixrun.config import keys
from matrixrun.config.axis import Axis, read_axes, replace_axes
from matrixrun.config.compose import Composer
from matrixrun.config.layer import Layer, read_layer
from matrixrun.config.plugins import SEARCHPATH
from matrixrun.config.project_keys import ProjectKeys
from matrixrun.config.repository import ConfigFile, ConfigRepository, Fragment
from matrixrun.config.rules import RawRule, read_raw_rules
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import TEXT, check_fields
from matrixrun.core.close_match import closest
from matrixrun.core.errors import ConfigError

CASE_FIELDS = ("description", "set", "matrix", "exclude", "include", "adjust")
SUITE_FIELDS = (*CASE_FIELDS, "cases", "known_issues", "defaults")


@dataclass(frozen=True)
class Block:
    """The fields that a suite and a case have in common. The lists stay unread until all axes are known."""

    set: Layer = field(default_factory=Layer)
    axes: Mapping[str, Axis] = field(default_factory=dict)
    exclude: tuple[SourceValue, ...] = ()
    include: tuple[SourceValue, ...] = ()
    adjust: tuple[SourceValue, ...] = ()

    def __add__(self, later: "Block") -> "Block":
        return Block(
            self.set + later.set,
            replace_axes(self.axes, later.axes),
            self.exclude + later.exclude,
            self.include + later.include,
            self.adjust + later.adjust,
        )


@dataclass
class RawSuite:
    """A suite before it is expanded into cells."""

    name: str
    file: str
    composer: Composer
    description: str = ""
    block: Block = field(default_factory=Block)
    cases: dict[str, Block] = field(default_factory=dict)
    paired: dict[str, set[str]] = field(default_factory=dict)  # The values of `case` and of each paired axis.
    raw_rules: list[RawRule] = field(default_factory=list)  # In order of precedence.


def read_suite(name: str, path: Path | None, repository: ConfigRepository) -> RawSuite:
    """Read a suite. With no path, return the ad hoc suite, which overrides alone describe."""
    file = ConfigFile("suite", path) if path else None
    source = RawSuite(name, repository.display_name(path) if path else "", Composer(repository, file))
    project_rules: list[RawRule] = []
    suite_rules: list[RawRule] = []
    included_rules: list[RawRule] = []
    files = [ConfigFile("known_issues", path) for path in repository.project_rule_files()]
    included = repository.includes([*files, *([file] if file else [])])
    for fragment, owner, included_file, *_ in included:
        if owner == "suite" and included_file is None:
            # The composer applies a choice in `defaults`. Here it only replaces an earlier one in `set`.
            kept = {key: old for key, old in source.block.set.choices.items() if key not in fragment.entries}
            source.block = replace(source.block, set=replace(source.block.set, choices=kept))
            continue
        rules = _merge_fragment(source, fragment, repository)
        if owner != "suite":
            project_rules += rules
        elif fragment.group == "suite":
            suite_rules += rules
        else:
            included_rules += rules
    for assignment in source.block.set.run:
        if assignment.key == SEARCHPATH:
            assignment.node.fail(f"{SEARCHPATH} can be set only in conf/matrixrun.yaml")
    source.raw_rules = _require_unique_names([*suite_rules, *project_rules, *included_rules])
    if file and not any(item.fragment.entries for item in included if item.owner == "suite"):
        if any(isinstance(item.value, dict) for item in repository.defaults(file)):
            return source  # Its options may set everything.
        hint = "give it a `set` with a command, a function or a model"
        raise ConfigError(source.file, "the suite is empty", hint)
    return source


def split_rules(fragment: Fragment) -> tuple[dict[str, SourceValue], Fragment]:
    """Separate a fragment's rule entries from its other entries."""
    rules, rest = {}, {}
    for name, node in fragment.entries.items():
        if name == "known_issues":
            if isinstance(node.value, list) and node.value:
                node.fail("known_issues is a mapping by name, not a list", "put a name in place of each `-`")
            rules.update(node.entries(name))
        elif name.startswith("known_issues.") or fragment.group == "known_issues":
            rules[name.removeprefix("known_issues.")] = node
        else:
            rest[name] = node
    return rules, Fragment(fragment.group, rest)


def _merge_fragment(source: RawSuite, fragment: Fragment, repository: ConfigRepository) -> list[RawRule]:
    """Merge a fragment into the suite, and return the rules that it defines."""
    rule_entries, rest = split_rules(fragment)
    rules, changes = read_raw_rules(rule_entries)
    source.block += Block(Layer(rules=tuple(changes)))
    if rest.group != "suite":
        source.block += Block(repository.read_fragment(rest))
        return rules
    entries, project = dict(rest.entries), repository.keys
    source.block += Block(read_layer({name: entries.pop(name) for name in rest.entries if _is_hydra(name)}))
    source.block += _read_block(entries, SUITE_FIELDS, "a suite", source, project)
    if "description" in entries and entries["description"].value is not None:
        source.description = TEXT.read(entries["description"], "description").strip()
    for name, node in entries["cases"].entries("cases").items() if "cases" in entries else ():
        block = _read_block(node.entries(f"case {name}"), CASE_FIELDS, f"case {name}", source, project)
        block = replace(block, set=block.set.require_cell_keys("in a case"))
        source.cases[name] = source.cases.get(name, Block()) + block
        source.paired.setdefault("case", set()).add(name)
    return rules


def _is_hydra(name: str) -> bool:
    return name.partition(".")[0] == "hydra"


def _read_block(
    entries: Mapping[str, SourceValue],
    fields: tuple[str, ...],
    what: str,
    source: RawSuite,
    project: ProjectKeys,
) -> Block:
    for name, node in entries.items():
        is_key = name.partition(".")[0] in keys.ROOTS
        if is_key and not closest(name, fields, min_similarity=0.8):
            hint = f"put {name} under `set`, or under `matrix` as an axis"
            node.fail(f"{what} has no field {name!r}", hint)
    check_fields(entries, fields, what)
    parts = {name: entries.get(name, SourceValue(None, "")) for name in fields}
    axes = read_axes(parts["matrix"].entries("matrix"), project)
    for axis in axes.values():
        if axis.paired:
            source.paired.setdefault(axis.name, set()).update(option.label for option in axis.options)
    exclude, include, adjust = (_read_rows(parts[name]) for name in ("exclude", "include", "adjust"))
    layer = read_layer(parts["set"].entries("set"), project)
    for group, choice in layer.choices.items():
        if isinstance(choice.node.value, list):
            hint = "several make an axis: put the key under `matrix`. To merge them, list them in `defaults`"
            choice.node.fail(f"{group} takes one option", hint)
    return Block(layer, axes, exclude, include, adjust)


def _read_rows(node: SourceValue) -> tuple[SourceValue, ...]:
    return () if node.value == {} else tuple(item for item in node.items() if item.value is not None)


def _require_unique_names(raw_rules: Iterable[RawRule]) -> list[RawRule]:
    found: dict[str, RawRule] = {}
    for raw in raw_rules:
        if (first := found.setdefault(raw.name, raw)) is not raw:
            hint = "rename one; to change a rule, give only the fields that differ and no `issue`"
            raise ConfigError(raw.where, f"rule {raw.name} is also defined at {first.where}", hint)
    return list(found.values())
