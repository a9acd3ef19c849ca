"""The files of a project and of the package, and their Hydra `defaults` lists."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from matrixrun.config import keys, search
from matrixrun.config.layer import Layer, read_layer
from matrixrun.config.node import Node
from matrixrun.config.reader import MAX_DEPTH, Document, read
from matrixrun.config.values import TEXT
from matrixrun.core.errors import nearest

PRIMARY = "matrixrun"
_FOLDERS = ("suite", "known_issues", *keys.GROUPS)
_DEFAULT = re.compile(r"((?:(?:override|optional)\s+)*)(.*?)(?:@(?:_here_|_global_|))?\Z", re.DOTALL)
_SPELLINGS = (*search.SUFFIXES, *map(str.upper, search.SUFFIXES))


@dataclass(frozen=True)
class Piece:
    """One file's own entries, or one choice in a `defaults` list. `group` is empty for whole keys."""

    group: str
    entries: Mapping[str, Node]


class Library:
    def __init__(self, config_dirs: Sequence[Path], cwd: Path) -> None:
        self.cwd = cwd.resolve()
        self._confs = search.conf_dirs(config_dirs, cwd)
        self._suites = search.suite_dirs(config_dirs, cwd)
        self._documents: dict[Path, Document] = {}
        self._options: dict[tuple[str, str], Layer] = {}

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path)

    def names(self, group: str) -> list[str]:
        return list(search.options(self._folders(group)))

    def _folders(self, group: str) -> list[Path]:
        return self._suites if group == "suite" else [conf / group for conf in self._confs]

    def find(self, group: str, name: str, beside: Path | None = None) -> Path | None:
        """`beside` is the group's file that asks. It never finds itself, so it can extend its namesake."""
        is_file = name.lower().endswith(search.SUFFIXES)
        spelt = [name] if is_file else [name + suffix for suffix in _SPELLINGS]
        folders = self._folders(group)
        if beside and beside.parent not in folders:
            folders = [beside.parent, *folders]
        if group == "suite" and is_file:
            folders = [*folders, self.cwd] if beside else [self.cwd, *folders]
        paths = (Path(os.path.normpath(folder / each)) for folder in folders for each in spelt)
        # os.path answers False for a name that is too long or holds a NUL, where pathlib raises.
        return next((path for path in paths if path != beside and os.path.isfile(path)), None)  # noqa: PTH113

    def require(self, group: str, node: Node, name: str) -> Path:
        path = self.find(group, name)
        if path is None:
            if name.lower().endswith(search.SUFFIXES) and "/" in name:
                node.fail(f"there is no file {name!r}", f"the working folder is {self.cwd}")
            hint = nearest(name.lower(), self.names(group))
            if group == "model":
                hint += (
                    f"\n  a Hugging Face id has an owner (org/name); for one without, write model.id={name}"
                )
            node.fail(f"there is no {group} {name!r}", hint)
        return path

    def option(self, group: str, name: str, node: Node) -> Layer:
        """What choosing this option sets."""
        if (group, name) not in self._options:
            if group == "model" and self.find(group, name) is None and self._is_model_id(name):
                layer = read_layer({"model.id": Node(name, node.where)})
            else:
                layer = self.layer(self.require(group, node, name), group)
            self._options[group, name] = (
                layer if group == "cluster" else layer.for_cells(f"in a {group} file")
            )
        return self._options[group, name]

    def _is_model_id(self, name: str) -> bool:
        return "/" in name or (bool(name) and os.path.isdir(self.cwd / name))  # noqa: PTH112

    def primary(self) -> Layer:
        """The defaults for every suite: the package's, then the project's."""
        paths = (conf / f"{PRIMARY}{suffix}" for conf in reversed(self._confs) for suffix in search.SUFFIXES)
        return sum((self.layer(path, "") for path in paths if path.is_file()), Layer())

    def project_rule_files(self) -> list[Path]:
        return list(search.options(self._folders("known_issues")[:-1]).values())

    def layer(self, path: Path, group: str) -> Layer:
        return sum((layer_of(piece) for piece in self.pieces(path, group, set())), Layer())

    def pieces(
        self, path: Path, group: str, seen: set[Path], chain: tuple[Path, ...] = ()
    ) -> Iterator[Piece]:
        """A file and all that its `defaults` bring, later over earlier, less the files in `seen`."""
        if path in seen:
            return
        seen.add(path)
        if path not in self._documents:
            self._documents[path] = read(path, self.name_of(path))
        document = self._documents[path]
        entries = document.root.entries(f"a {group or 'config'} file")
        # Keys that start with x- or a dot only hold anchors, as in Compose and GitLab files.
        own = {name: node for name, node in entries.items() if not name.startswith(("x-", "."))}
        defaults = own.pop("defaults", Node(None, "")).items()
        if not any(item.value == "_self_" for item in defaults):
            defaults = [*defaults, Node("_self_", "")]
        for item in defaults:
            if item.value == "_self_":
                yield _placed(group, document, own)
                continue
            for found in self._default(item, group, path):
                if isinstance(found, Piece):
                    yield found
                    continue
                if found[1] in (*chain, path):
                    circle = " -> ".join(self.name_of(each) for each in (*chain, path, found[1]))
                    item.fail(f"`defaults` go in a circle: {circle}")
                if len(chain) >= MAX_DEPTH:
                    item.fail(f"`defaults` are nested deeper than the limit of {MAX_DEPTH} files")
                yield from self.pieces(found[1], found[0], seen, (*chain, path))

    def _default(self, item: Node, own: str, path: Path) -> Iterator[Piece | tuple[str, Path]]:
        """What an item of `defaults` stands for: choices of options, and files with their groups."""
        for is_optional, group, value in _read_default(item, own):
            if group == "suite" and own != "suite":
                item.fail("only a suite can extend a suite")
            beside = path if group == own else None
            names = [TEXT.read(each, "an option in defaults") for each in value.items()]
            found = {name: self.find(group, name, beside) for name in names}
            if is_optional and not any(found.values()):
                continue
            if group in keys.GROUPS and group != own:
                yield Piece("", {group: replace(value, blank=False)})
                continue
            for name, file in found.items():
                if file or not is_optional:
                    yield group, file or self.require(group, item, name)


def _read_default(item: Node, own: str) -> Iterator[tuple[bool, str, Node]]:
    """Whether it is optional, the group, and the options. `override` adds nothing, as later wins anyway."""
    pairs = item.value.items() if isinstance(item.value, dict) else [(TEXT.read(item, "defaults"), None)]
    for text, value in pairs:
        words, name = _DEFAULT.findall(text)[0]
        group, _, option = re.sub("^suites(?=/|$)", "suite", name.removeprefix("/")).partition("/")
        if value is None:
            group, option = (group, option) if option and group in _FOLDERS else (own, name)
        elif option or group not in _FOLDERS:
            item.fail(f"there is no group {name!r}", nearest(name, _FOLDERS))
        yield "optional" in words, group, value or Node(option, item.where)


def _placed(group: str, document: Document, entries: Mapping[str, Node]) -> Piece:
    package = document.package
    if group == "suite" or package in (None, "_group_", group):
        return Piece(group, entries)
    if package == "_global_":
        return Piece("", entries)
    return Piece("", {f"{package}.{name}": node for name, node in entries.items()})


def layer_of(piece: Piece) -> Layer:
    return read_layer({_whole_key(piece.group, name): node for name, node in piece.entries.items()})


def _whole_key(group: str, name: str) -> str:
    """A group's file holds the group's own keys, and may hold other keys of a cell beside them."""
    head = name.partition(".")[0]
    if not group or head == group:
        return name
    if group == "engine":
        foreign = head in keys.ROOTS - keys.RUN_ROOTS and name != "model"
    else:
        foreign = group != "known_issues" and head in keys.ROOTS and keys.find(f"{group}.{name}") is None
    return name if foreign or head == "known_issues" else f"{group}.{name}"
