"""Serves our files to Hydra. It gets only their `defaults` lists and packages, so values keep their lines."""

import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig

from matrixrun.config import hydra_keys, keys
from matrixrun.config.interpolation import is_deferred
from matrixrun.config.repository import ConfigFile, ConfigRepository
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import TEXT

ROOT = "#root"
# The folders whose files have a fixed place in a cell or a suite.
_FIXED_FOLDERS = ("suite", "known_issues", *keys.GROUPS)
_ITEM = re.compile(r"((?:(?:override|optional)\s+)*)([^@]*)(?:@(.*))?", re.DOTALL)
_NO_PACKAGE = (None, "", "_here_", "_global_")


class Located:
    """An item of a `defaults` list that knows where it was written."""

    node: SourceValue
    parent: ConfigFile | None = None
    problem: str | None = None  # Why its interpolation could not be resolved.

    def at(self, node: SourceValue, parent: ConfigFile | None = None) -> Self:
        self.node, self.parent = node, parent
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return copy.copy(self)  # Hydra copies each list before it changes the items' own fields.

    def _resolve_interpolation_impl(self, known_choices: DictConfig, val: str | None) -> str:
        try:
            return str(super()._resolve_interpolation_impl(known_choices, val))  # type: ignore[misc]
        except Exception:  # Hydra also uses an assertion, for a group that has no option.
            self.problem = f"cannot resolve {val!r}: it can name only groups that have an option"
            return "???"


class GroupItem(Located, GroupDefault):
    """`group: option`."""

    choice: SourceValue | None = None  # The option, if this is a built-in group in its usual place.
    overrides_choice = False


class FileItem(Located, ConfigDefault):
    """`file`, with no group."""

    file: ConfigFile | None = None  # Set if the name does not depend on Hydra's search.


class FileSource(ConfigSource):
    """A Hydra config source for the files of a repository."""

    def __init__(self, repository: ConfigRepository) -> None:
        super().__init__("matrixrun", "matrixrun://")
        self.repository = repository
        self.root: list[InputDefault] = []  # The `defaults` list of the config named ROOT.
        # Hydra names a file by its group and name. One that is hidden, or lies elsewhere, has a number.
        self._numbered: list[ConfigFile] = []
        self._results: dict[ConfigFile, ConfigResult] = {}

    @staticmethod
    def scheme() -> str:
        return "matrixrun"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return bool(self.repository.names(config_path))

    def is_config(self, config_path: str) -> bool:
        return config_path == ROOT or self.find(config_path) is not None

    def find(self, config_path: str) -> ConfigFile | None:
        if numbered := re.search(r"(?:^|/)\0(\d+)\Z", config_path):
            return self._numbered[int(numbered[1])]
        group, _, name = config_path.partition("/") if "/" in config_path else ("", "", config_path)
        return self.repository.find(group, name)

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path == ROOT:
            return self._result(self.root, None)
        file = self.find(config_path)
        assert file is not None
        if file not in self._results:
            self._results[file] = self._result([*self._read_defaults(file)], self.repository.package(file))
        return self._results[file]

    def include(self, file: ConfigFile, folder: str, package: str | None) -> FileItem:
        """Return an item for a file. Its own items will be relative to `folder`."""
        if file not in self._numbered:
            self._numbered.append(file)
        item = FileItem(path=f"{folder}\0{self._numbered.index(file)}", package=package)
        item.file = file
        return item

    def _result(self, items: list[InputDefault], package: str | None) -> ConfigResult:
        if not any(item.is_self() for item in items):
            items = [*items, ConfigDefault(path="_self_")]
        # Hydra wants `override` items last. They take no place in the order, so they can be moved there.
        items = sorted(items, key=lambda item: item.is_override())
        return ConfigResult(self.provider, self.path, DictConfig({}), {"package": package}, items)

    def _read_defaults(self, file: ConfigFile) -> Iterator[InputDefault]:
        listed: dict[str, GroupItem] = {}
        nodes = self.repository.defaults(file)
        for repeated in [node for node in nodes if node.value == "_self_"][1:]:
            repeated.fail("_self_ is listed twice")
        for node in nodes:
            is_deferred(node)  # Fails on bad syntax.
            pairs = node.value if isinstance(node.value, dict) else {TEXT.read(node, "defaults"): None}
            for text, value in pairs.items():
                for item in self._read_item(text, value, node, file):
                    if value is None and isinstance(item, GroupItem) and item.choice:
                        # `engine/a` chooses an option, and `engine/b` after it makes that a list of options.
                        first = listed.setdefault(str(item.group), item)
                        if first is not item and first.choice:
                            first.choice = SourceValue([*first.choice.items(), item.choice], first.node.where)
                            first.value = _options(first.choice)
                            continue
                    yield item

    def _read_item(
        self, text: str, value: SourceValue | None, node: SourceValue, file: ConfigFile
    ) -> Iterator[InputDefault]:
        modifiers, written, package = _ITEM.fullmatch(text).groups()  # type: ignore[union-attr]
        is_optional, name = "optional" in modifiers, re.sub("^suites(?=/|$)", "suite", written.lstrip("/"))
        if not name or (name == "_self_" and (package is not None or value)):
            node.fail(f"{text!r} is not an item of a `defaults` list", "write `- file` or `- group: option`")
        folder, _, option = name.partition("/")
        # Only in a project's own group is a name such as `engine` relative to the file's folder.
        is_absolute = written.startswith("/") or file.group in ("", *_FIXED_FOLDERS)
        is_fixed = is_absolute and folder in _FIXED_FOLDERS and package in _NO_PACKAGE
        if name == "_self_":
            yield ConfigDefault(path="_self_")
        elif folder == "hydra":
            group, chosen = (name, value.value) if value else name.rpartition("/")[::2]
            if problem := hydra_keys.check_choice(group, chosen):
                node.fail(problem)
        elif is_fixed and bool(option) == (value is None):
            value = replace(value, blank=False) if value else SourceValue(option, node.where)
            if folder in keys.GROUPS and folder != file.group:
                yield from self._choice(folder, package, value, modifiers, file)
            else:
                for item in value.items():
                    yield from self._extension(folder, item, is_optional, file)
        elif value is not None:
            is_absolute = written.startswith("/") or file.group == "suite"
            group = f"/{name}" if is_absolute else name
            default = GroupItem(group=group, value=_options(value), package=package, optional=is_optional)
            default.override = "override" in modifiers
            yield default.at(node, file)
        else:
            yield from self._file_item(written, package, is_optional, node, file)

    def _choice(
        self, group: str, package: str | None, value: SourceValue, modifiers: str, file: ConfigFile
    ) -> Iterator[GroupItem]:
        options = _options(value)
        is_optional = "optional" in modifiers
        if is_optional and not is_deferred(value):
            found = [item for item in value.items() if self.repository.find_path(group, item.value)]
            if not found:
                return
            value = replace(value, value=found) if isinstance(options, list) else value
        item = GroupItem(group=f"/{group}", value=_options(value), package=package, optional=is_optional)
        item.choice, item.overrides_choice = value, "override" in modifiers
        yield item.at(value, file)

    def _extension(
        self, group: str, node: SourceValue, is_optional: bool, file: ConfigFile
    ) -> Iterator[FileItem]:
        """Yield the item for a suite, a file of rules, or another file of this file's group."""
        if group == "suite" and file.group != "suite":
            node.fail("only a suite can extend a suite")
        name = TEXT.read(node, "an option in defaults")
        path = self.repository.find_path(group, name, file.path if group == file.group else None)
        if path or not is_optional:
            found = ConfigFile(group, path or self.repository.require(group, node, name))
            if group == "known_issues" and not self.repository.package(found):
                yield self.include(found, "/known_issues/", "_global_.known_issues").at(node, file)
            else:
                yield self.include(found, "", None).at(node, file)

    def _file_item(
        self, name: str, package: str | None, is_optional: bool, node: SourceValue, file: ConfigFile
    ) -> Iterator[FileItem]:
        path: Path | None = None
        if file.group in ("", *_FIXED_FOLDERS) and package in _NO_PACKAGE and "${" not in name:
            relative = name.lstrip("/")
            path = self.repository.find_path(file.group, relative, file.path)
            folder = relative.rpartition("/")[0]
            is_elsewhere = self.is_group(folder) if folder else name[0] == "/" and self.is_config(name[1:])
            if file.group and (path or not is_elsewhere):
                yield from self._extension(file.group, replace(node, value=relative), is_optional, file)
                return
        folder = name[: name.rfind("/") + 1]
        if path and (not folder or self._has_complete_keys(ConfigFile("", path))):
            found = ConfigFile("", path)
            item = self.include(found, folder, None if self.repository.package(found) else "_here_")
            yield item.at(node, file)
        else:
            absolute = f"/{name.lstrip('/')}" if file.group == "suite" and "/" in name else name
            yield FileItem(path=absolute, package=package, optional=is_optional).at(node, file)

    def _has_complete_keys(self, file: ConfigFile) -> bool:
        """Return whether a file in a subfolder sets only built-in keys, and so needs no package."""
        roots = {name.partition(".")[0] for name in self.repository.entries(file)}
        return bool(roots) and roots <= {*keys.ROOTS, "known_issues"}

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return self.repository.names(config_path)


def _options(node: SourceValue) -> str | list[str] | None:
    if isinstance(node.value, list):
        return [TEXT.read(item, "an option in defaults") for item in node.value]
    return None if node.value is None else TEXT.read(node, "an option in defaults")
