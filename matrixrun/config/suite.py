"""A suite's files, brought to one spelling and merged."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from matrixrun.config import keys
from matrixrun.config.axis import Axis, read_axes
from matrixrun.config.layer import Assignment, Layer, read_layer
from matrixrun.config.library import Library, Piece, layer_of
from matrixrun.config.node import Node
from matrixrun.config.rules import Draft, read_drafts
from matrixrun.config.values import TEXT, check_fields
from matrixrun.core.errors import ConfigError

CASE_FIELDS = ("description", "set", "matrix", "exclude", "include", "adjust")
SUITE_FIELDS = (*CASE_FIELDS, "cases", "known_issues", "defaults")


@dataclass(frozen=True)
class Block:
    """What a suite or a case says of its cells. The lists stay nodes until all axes are known."""

    set: Layer = field(default_factory=Layer)
    axes: Mapping[str, Axis] = field(default_factory=dict)
    exclude: tuple[Node, ...] = ()
    include: tuple[Node, ...] = ()
    adjust: tuple[Node, ...] = ()

    def __add__(self, later: "Block") -> "Block":
        return Block(
            self.set + later.set,
            {**self.axes, **later.axes},
            self.exclude + later.exclude,
            self.include + later.include,
            self.adjust + later.adjust,
        )


@dataclass
class Source:
    """A suite as written. `paired` holds the values of `case` and of each paired axis in any of its files."""

    name: str
    file: str
    description: str = ""
    block: Block = field(default_factory=Block)
    cases: dict[str, Block] = field(default_factory=dict)
    paired: dict[str, set[str]] = field(default_factory=dict)
    drafts: list[Draft] = field(default_factory=list)


def read_suite(name: str, path: Path | None, library: Library) -> Source:
    """With no path, the suite that only overrides describe."""
    source = Source(name, library.name_of(path) if path else "")
    seen: set[Path] = set()
    project = [
        piece for file in library.project_rule_files() for piece in library.pieces(file, "known_issues", seen)
    ]
    pieces = list(library.pieces(path, "suite", seen)) if path else []
    own, asked, shared = list[Draft](), list[Draft](), list[Draft]()
    for piece, drafts in [(each, shared) for each in project] + [(each, own) for each in pieces]:
        rules, rest = split_rules(piece)
        found, changes = read_drafts(rules)
        (asked if drafts is own and piece.group != "suite" else drafts).extend(found)
        _add(source, rest, changes)
    source.drafts = _distinct([*own, *shared, *asked])
    if path and not any(piece.entries for piece in pieces):
        raise ConfigError(
            source.file, "the suite is empty", "give it a `set` with a command, a function or a model"
        )
    return source


def split_rules(piece: Piece) -> tuple[dict[str, Node], Piece]:
    rules, rest = {}, {}
    for name, node in piece.entries.items():
        if name == "known_issues":
            if isinstance(node.value, list) and node.value:
                node.fail("known_issues is a mapping by name, not a list", "put a name in place of each `-`")
            rules.update(node.entries(name))
        elif name.startswith("known_issues.") or piece.group == "known_issues":
            rules[name.removeprefix("known_issues.")] = node
        else:
            rest[name] = node
    return rules, Piece(piece.group, rest)


def _add(source: Source, piece: Piece, changes: list[Assignment]) -> None:
    source.block += Block(Layer(rules=tuple(changes)))
    if piece.group != "suite":
        source.block += Block(layer_of(piece))
        return
    entries = piece.entries
    source.block += _read_block(entries, SUITE_FIELDS, "a suite", source)
    if "description" in entries and entries["description"].value is not None:
        source.description = TEXT.read(entries["description"], "description").strip()
    for name, node in entries["cases"].entries("cases").items() if "cases" in entries else ():
        block = _read_block(node.entries(f"case {name}"), CASE_FIELDS, f"case {name}", source)
        block = replace(block, set=block.set.for_cells("in a case"))
        source.cases[name] = source.cases.get(name, Block()) + block
        source.paired.setdefault("case", set()).add(name)


def _read_block(entries: Mapping[str, Node], fields: tuple[str, ...], what: str, source: Source) -> Block:
    for name, node in entries.items():
        is_key = name.partition(".")[0] in keys.ROOTS
        if is_key and not difflib.get_close_matches(name, fields, cutoff=0.8):
            node.fail(
                f"{what} has no field {name!r}", f"put {name} under `set`, or under `matrix` as an axis"
            )
    check_fields(entries, fields, what)
    parts = {name: entries.get(name, Node(None, "")) for name in fields}
    axes = read_axes(parts["matrix"].entries("matrix"))
    for axis in axes.values():
        if axis.paired:
            source.paired.setdefault(axis.name, set()).update(option.label for option in axis.options)
    exclude, include, adjust = (_rows(parts[name]) for name in ("exclude", "include", "adjust"))
    return Block(read_layer(parts["set"].entries("set")), axes, exclude, include, adjust)


def _rows(node: Node) -> tuple[Node, ...]:
    return () if node.value == {} else tuple(item for item in node.items() if item.value is not None)


def _distinct(drafts: Iterable[Draft]) -> list[Draft]:
    found: dict[str, Draft] = {}
    for draft in drafts:
        if (first := found.setdefault(draft.name, draft)) is not draft:
            hint = "rename one; to change a rule, give only the fields that differ and no `issue`"
            raise ConfigError(draft.where, f"rule {draft.name} is also defined at {first.where}", hint)
    return list(found.values())
