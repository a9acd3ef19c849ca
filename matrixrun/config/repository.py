"""Finds and reads the config files of the project, its plugins and the package."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from matrixrun.config import keys, plugins, search_path
from matrixrun.config.layer import Layer, read_layer
from matrixrun.config.overrides import override_key, parse_override
from matrixrun.config.project_keys import ProjectKeys
from matrixrun.config.source_value import SourceValue
from matrixrun.config.yaml_reader import Document, read_yaml
from matrixrun.core.errors import ConfigError, spelling_hint

if TYPE_CHECKING:
    from matrixrun.config.defaults_list import DefaultsResolver

# What a file can be a part of, besides a suite, a file of rules and the option of a built-in group.
PRIMARY, OWN = "primary config", "own group"

_SUFFIX_SPELLINGS = (*search_path.SUFFIXES, *map(str.upper, search_path.SUFFIXES))
_PACKAGE_ROOT = re.compile(r"@(?:_global_\.)?([\w-]+)")


class ConfigFile(NamedTuple):
    group: str  # The top-level folder. Empty for a file directly in `conf`.
    path: Path
    model_id: str | None = None  # Set for an option of `model` that is a model's id, and so has no file.


@dataclass(frozen=True, eq=False)
class Fragment:
    """One file's own entries, or one choice in a `defaults` list."""

    group: str  # The group that the entries belong to. Empty if their keys are already complete.
    entries: Mapping[str, SourceValue]


class Included(NamedTuple):
    """A fragment, as a `defaults` list includes it."""

    fragment: Fragment
    owner: str  # PRIMARY, OWN, `suite`, `known_issues` or a built-in group.
    file: ConfigFile | None  # None for a choice.
    package: str
    overrides: bool = False  # Whether a choice has the keyword `override`.
    optional: bool = False


class ConfigRepository:
    """The suites and group options on the search path. Each file is read once."""

    def __init__(
        self, config_dirs: Sequence[Path], cwd: Path, added: Sequence[Path], arguments: Sequence[str]
    ) -> None:
        """`added` are the folders of plugins and of `hydra.searchpath`. `arguments` may name packages."""
        self.cwd = cwd.resolve()
        self.conf_dirs = search_path.conf_dirs(config_dirs, cwd, added)
        self.suite_dirs = search_path.suite_dirs(config_dirs, cwd, added)
        *self._project_dirs, self._packaged_dir = search_path.conf_dirs(config_dirs, cwd)
        self._arguments = arguments
        self._document = functools.cache(self._read_document)
        self.find = functools.cache(self._find)
        self.names = functools.cache(self._names)
        self.read_fragment = functools.cache(self._read_fragment)
        self.keys = ProjectKeys(
            lambda group: bool(self.names(group)), lambda root: root in self._packages, self.groups
        )

    @functools.cached_property
    def defaults_resolver(self) -> "DefaultsResolver":
        from matrixrun.config.defaults_list import DefaultsResolver  # Hydra is slow to import.

        return DefaultsResolver(self)

    def display_name(self, path: Path) -> str:
        return str(path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path)

    def groups(self) -> list[str]:
        return search_path.list_groups(self.conf_dirs)

    def _names(self, group: str) -> list[str]:
        return list(search_path.find_yaml_files(self._folders(group)))

    def _folders(self, group: str) -> list[Path]:
        return self.suite_dirs if group == "suite" else [conf / group for conf in self.conf_dirs]

    def _find(self, group: str, name: str) -> ConfigFile | None:
        if path := self.find_path(group, name):
            return ConfigFile(group, path)
        is_model_id = group == "model" and ("/" in name or (name and os.path.isdir(self.cwd / name)))  # noqa: PTH112
        return ConfigFile(group, Path(name), name) if is_model_id else None

    def find_path(self, group: str, name: str, referrer: Path | None = None) -> Path | None:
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
        if (path := self.find_path(group, name)) is None:
            raise self.missing(group, name, node)
        return path

    def missing(self, group: str, name: str, node: SourceValue) -> ConfigError:
        if name.lower().endswith(search_path.SUFFIXES) and "/" in name:
            return ConfigError(node.where, f"there is no file {name!r}", f"the working folder is {self.cwd}")
        hint = spelling_hint(name.lower(), self.names(group))
        if group == "model":
            hint += f"\n  for a Hugging Face id that has no owner (org/name), write model.id={name}"
        return ConfigError(node.where, f"there is no {group or 'file'} {name!r}", hint)

    def primary_files(self) -> list[ConfigFile]:
        """Return the defaults for every suite: the package's matrixrun.yaml, then the project's."""
        folders = [self._packaged_dir, *reversed(self._project_dirs)]
        return [ConfigFile("", path) for path in search_path.primary_files(folders)]

    def project_rule_files(self) -> list[Path]:
        folders = [conf / "known_issues" for conf in self._project_dirs]
        return list(search_path.find_yaml_files(folders).values())

    def includes(self, files: Sequence[ConfigFile]) -> list[Included]:
        """Return these files and all that they always include, without the options of any group."""
        included = self.defaults_resolver.resolve(files, {}).included
        return [item for item in included if item.owner != OWN]

    def entries(self, file: ConfigFile) -> dict[str, SourceValue]:
        # Keys that start with x- or a dot only hold anchors, as in Compose and GitLab files.
        entries = self._root(file).items()
        return {
            name: node for name, node in entries if name != "defaults" and not name.startswith(("x-", "."))
        }

    def defaults(self, file: ConfigFile) -> list[SourceValue]:
        return self._root(file).get("defaults", SourceValue(None, "")).items()

    def package(self, file: ConfigFile) -> str | None:
        """Return the name in the file's `# @package` header, if that moves it."""
        package = None if file.model_id or file.group == "suite" else self._document(file.path).package
        return None if package == "_group_" else package

    def fragment(self, file: ConfigFile, package: str, chosen_at: str) -> Fragment:
        """Return a file's entries as they apply in a package."""
        entries = {"id": SourceValue(file.model_id, chosen_at)} if file.model_id else self.entries(file)
        is_at_home = package == file.group or not (package or self.package(file))
        if file.group == "suite" or (file.group in ("known_issues", *keys.GROUPS) and is_at_home):
            return Fragment(file.group, entries)
        if package and (root := package.partition(".")[0]) not in keys.ROOTS and not self.names(root):
            self._packages.add(root)  # The suite that names it may lie outside the search path.
        return Fragment("", {f"{package}.{name}".lstrip("."): node for name, node in entries.items()})

    def _read_fragment(self, fragment: Fragment) -> Layer:
        entries = {_qualify_key(fragment.group, name): node for name, node in fragment.entries.items()}
        return read_layer(entries, self.keys)

    def _root(self, file: ConfigFile) -> Mapping[str, SourceValue]:
        if file.model_id:
            return {}
        return self._document(file.path).root.entries(f"a {file.group or 'config'} file")

    def _read_document(self, path: Path) -> Document:
        return read_yaml(path, self.display_name(path))

    @functools.cached_property
    def _packages(self) -> set[str]:
        """The top-level keys that a header or a `group@package` places a file under."""
        texts = [argument.partition("=")[0] for argument in self._arguments]
        for path in search_path.find_yaml_files([*self.conf_dirs[:-1], *self.suite_dirs[:-1]], ".").values():
            with contextlib.suppress(ConfigError):  # A broken file is reported when it is used.
                file = ConfigFile("", path)
                texts.append(f"@{self.package(file) or ''}")
                texts += (item.value for item in self.defaults(file) if isinstance(item.value, str))
                texts += _all_keys(self._document(path).root)
        return {root for text in texts for root in _PACKAGE_ROOT.findall(text)}


def open_repository(overrides: Sequence[str], config_dirs: Sequence[Path], cwd: Path) -> ConfigRepository:
    """Return the repository for a command line, with the folders of `hydra.searchpath` and of plugins."""
    override = None
    for argument in overrides:
        if override_key(argument) == plugins.SEARCHPATH:
            override = next(iter(parse_override(argument, lambda key: ()).values), SourceValue([], argument))
    imported = plugins.import_plugins(cwd.resolve())
    primary_files = search_path.primary_files(search_path.conf_dirs(config_dirs, cwd))
    added = [*plugins.read_searchpath(primary_files, cwd, override), *imported]
    return ConfigRepository(config_dirs, cwd, added, overrides)


def _all_keys(node: SourceValue) -> Iterator[str]:
    if isinstance(node.value, dict):
        yield from node.value
    if isinstance(node.value, dict | list):
        for inner in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from _all_keys(inner)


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
