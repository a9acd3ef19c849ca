"""Finds and reads the config files of the project and the package, following their `defaults` lists."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from matrixrun.config import keys, search_path
from matrixrun.config.layer import Layer, read_layer
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import TEXT
from matrixrun.config.yaml_reader import MAX_DEPTH, Document, read_yaml
from matrixrun.core.errors import spelling_hint

_GROUP_FOLDERS = ("suite", "known_issues", *keys.GROUPS)
_DEFAULTS_ITEM = re.compile(r"((?:(?:override|optional)\s+)*)(.*?)(?:@(?:_here_|_global_|))?\Z", re.DOTALL)
_SUFFIX_SPELLINGS = (*search_path.SUFFIXES, *map(str.upper, search_path.SUFFIXES))


@dataclass(frozen=True)
class Fragment:
    """One file's own entries, or one choice in a `defaults` list."""

    group: str  # The group that the entries belong to. Empty if their keys are already complete.
    entries: Mapping[str, SourceValue]


class ConfigRepository:
    """The suites and group options on the search path. Each file is read once."""

    def __init__(self, config_dirs: Sequence[Path], cwd: Path) -> None:
        self.cwd = cwd.resolve()
        self._conf_dirs = search_path.conf_dirs(config_dirs, cwd)
        self._suite_dirs = search_path.suite_dirs(config_dirs, cwd)
        self._documents: dict[Path, Document] = {}
        self._options: dict[tuple[str, str], Layer] = {}

    def display_name(self, path: Path) -> str:
        return str(path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path)

    def names(self, group: str) -> list[str]:
        return list(search_path.find_yaml_files(self._folders(group)))

    def _folders(self, group: str) -> list[Path]:
        return self._suite_dirs if group == "suite" else [conf / group for conf in self._conf_dirs]

    def find(self, group: str, name: str, referrer: Path | None = None) -> Path | None:
        """Return the file of a suite or an option, or None.

        `referrer` is the file whose `defaults` list asks. It is skipped, so a file can extend one of the same
        name further along the search path.
        """
        is_file = name.lower().endswith(search_path.SUFFIXES)
        file_names = [name] if is_file else [name + suffix for suffix in _SUFFIX_SPELLINGS]
        folders = self._folders(group)
        if referrer and referrer.parent not in folders:
            folders = [referrer.parent, *folders]
        if group == "suite" and is_file:
            folders = [*folders, self.cwd] if referrer else [self.cwd, *folders]
        paths = (Path(os.path.normpath(folder / file_name)) for folder in folders for file_name in file_names)
        # os.path returns False for a name that is too long or contains a NUL, where pathlib raises.
        return next((path for path in paths if path != referrer and os.path.isfile(path)), None)  # noqa: PTH113

    def require(self, group: str, node: SourceValue, name: str) -> Path:
        path = self.find(group, name)
        if path is None:
            if name.lower().endswith(search_path.SUFFIXES) and "/" in name:
                node.fail(f"there is no file {name!r}", f"the working folder is {self.cwd}")
            hint = spelling_hint(name.lower(), self.names(group))
            if group == "model":
                hint += f"\n  for a Hugging Face id that has no owner (org/name), write model.id={name}"
            node.fail(f"there is no {group} {name!r}", hint)
        return path

    def option(self, group: str, name: str, node: SourceValue) -> Layer:
        """Return what this option of a group sets. `node` is where it was chosen."""
        if (group, name) not in self._options:
            if group == "model" and self.find(group, name) is None and self._is_model_id(name):
                layer = read_layer({"model.id": SourceValue(name, node.where)})
            else:
                layer = self._read_file(self.require(group, node, name), group)
            if group != "cluster":
                layer.require_cell_keys(f"in a {group} file")
            self._options[group, name] = layer
        return self._options[group, name]

    def _is_model_id(self, name: str) -> bool:
        return "/" in name or (bool(name) and os.path.isdir(self.cwd / name))  # noqa: PTH112

    def primary(self) -> Layer:
        """Return the defaults for every suite: the package's matrixrun.yaml, then the project's."""
        names = [f"matrixrun{suffix}" for suffix in search_path.SUFFIXES]
        paths = (conf / name for conf in reversed(self._conf_dirs) for name in names)
        return sum((self._read_file(path, "") for path in paths if path.is_file()), Layer())

    def project_rule_files(self) -> list[Path]:
        *project_dirs, _packaged_dir = self._folders("known_issues")
        return list(search_path.find_yaml_files(project_dirs).values())

    def _read_file(self, path: Path, group: str) -> Layer:
        return sum((read_fragment(fragment) for fragment in self.fragments(path, group, set())), Layer())

    def fragments(
        self, path: Path, group: str, seen: set[Path], ancestors: tuple[Path, ...] = ()
    ) -> Iterator[Fragment]:
        """Yield a file's entries and all that its `defaults` include, in merge order, except `seen` files."""
        if path in seen:
            return
        seen.add(path)
        if path not in self._documents:
            self._documents[path] = read_yaml(path, self.display_name(path))
        document = self._documents[path]
        entries = document.root.entries(f"a {group or 'config'} file")
        # Keys that start with x- or a dot only hold anchors, as in Compose and GitLab files.
        own_entries = {name: node for name, node in entries.items() if not name.startswith(("x-", "."))}
        defaults = own_entries.pop("defaults", SourceValue(None, "")).items()
        if not any(item.value == "_self_" for item in defaults):
            defaults = [*defaults, SourceValue("_self_", "")]
        for item in defaults:
            if item.value == "_self_":
                yield _apply_package_header(group, document, own_entries)
                continue
            for found in self._resolve_default(item, group, path):
                if isinstance(found, Fragment):
                    yield found
                    continue
                included_group, included = found
                if included in (*ancestors, path):
                    cycle = " -> ".join(map(self.display_name, (*ancestors, path, included)))
                    item.fail(f"`defaults` lists include each other in a circle: {cycle}")
                if len(ancestors) >= MAX_DEPTH:
                    item.fail(f"`defaults` are nested deeper than the limit of {MAX_DEPTH} files")
                yield from self.fragments(included, included_group, seen, (*ancestors, path))

    def _resolve_default(
        self, item: SourceValue, own_group: str, path: Path
    ) -> Iterator[Fragment | tuple[str, Path]]:
        """Yield what a `defaults` item refers to: choices of options, and files with their groups."""
        for is_optional, group, value in _parse_default(item, own_group):
            if group == "suite" and own_group != "suite":
                item.fail("only a suite can extend a suite")
            referrer = path if group == own_group else None
            names = [TEXT.read(option, "an option in defaults") for option in value.items()]
            found = {name: self.find(group, name, referrer) for name in names}
            if is_optional and not any(found.values()):
                continue
            if group in keys.GROUPS and group != own_group:
                yield Fragment("", {group: replace(value, blank=False)})
                continue
            for name, file in found.items():
                if file or not is_optional:
                    yield group, file or self.require(group, item, name)


def _parse_default(item: SourceValue, own_group: str) -> Iterator[tuple[bool, str, SourceValue]]:
    """Yield (is optional, group, options). `override` is ignored, since later items win anyway."""
    pairs = item.value.items() if isinstance(item.value, dict) else [(TEXT.read(item, "defaults"), None)]
    for text, value in pairs:
        modifiers, name = _DEFAULTS_ITEM.findall(text)[0]
        group, _, option = re.sub("^suites(?=/|$)", "suite", name.removeprefix("/")).partition("/")
        if value is None:
            group, option = (group, option) if option and group in _GROUP_FOLDERS else (own_group, name)
        elif option or group not in _GROUP_FOLDERS:
            item.fail(f"there is no group {name!r}", spelling_hint(name, _GROUP_FOLDERS))
        yield "optional" in modifiers, group, value or SourceValue(option, item.where)


def _apply_package_header(group: str, document: Document, entries: Mapping[str, SourceValue]) -> Fragment:
    package = document.package
    if group == "suite" or package in (None, "_group_", group):
        return Fragment(group, entries)
    if package == "_global_":
        return Fragment("", entries)
    return Fragment("", {f"{package}.{name}": node for name, node in entries.items()})


def read_fragment(fragment: Fragment) -> Layer:
    return read_layer({_qualify_key(fragment.group, name): node for name, node in fragment.entries.items()})


def _qualify_key(group: str, name: str) -> str:
    """Prefix a key in a group's file with the group, unless it is a cell's key outside that group."""
    root = name.partition(".")[0]
    if not group or root == group:
        return name
    if group == "engine":
        is_other_key = root in keys.ROOTS - keys.RUN_ROOTS and name != "model"
    else:
        is_other_key = group != "known_issues" and root in keys.ROOTS and keys.find(f"{group}.{name}") is None
    return name if is_other_key or root == "known_issues" else f"{group}.{name}"
