"""Has Hydra resolve the `defaults` lists, and returns the files that result in their order."""

import collections
import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra import version
from hydra._internal import config_repository
from hydra._internal import defaults_list as hydra_defaults
from hydra.core.default_element import ConfigDefault, DefaultsTreeNode, InputDefault
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf.errors import OmegaConfBaseException

from matrixrun.config import keys
from matrixrun.config.hydra_source import ROOT, FileItem, FileSource, GroupItem, Located
from matrixrun.config.repository import OWN, PRIMARY, ConfigFile, ConfigRepository, Fragment, Included
from matrixrun.config.source_value import SourceValue
from matrixrun.core.errors import ConfigError, spelling_hint

_MAX_ITEMS = 5000
_CHOICE_PACKAGE = "_global_._choice_"

Option = str | Sequence[str] | None


@dataclass(frozen=True)
class DefaultsList:
    """What the `defaults` lists come to for one choice of options."""

    included: list[Included]  # In Hydra's order.
    options: Mapping[str, Option]  # By group, or by `group@package`.
    appended: set[str]  # The chosen groups that are in no file's list.
    # Missing files and the like. They are not raised, because a later choice may still mend them.
    problems: list[ConfigError]


class DefaultsResolver:
    """Resolves the `defaults` lists of one repository's files."""

    def __init__(self, repository: ConfigRepository) -> None:
        self._source = FileSource(repository)
        self._fragments: dict[Any, Fragment] = {}
        if not hasattr(version.getbase(), "major"):  # A Hydra app that calls matrixrun keeps its own.
            version.setbase("1.3")

    def resolve(
        self, files: Sequence[ConfigFile], choices: Mapping[str, tuple[Option, SourceValue]]
    ) -> DefaultsList:
        """Resolve the lists of these files. A choice overrides the item of its group, or else adds one."""
        appended = {key for key, (option, _) in choices.items() if option and key not in keys.GROUPS}
        walk = self._run(files, choices, appended)
        listed = collections.Counter(item.get_override_key() for item in walk.groups if item.parent)
        # Hydra reads the lists backwards, so it meets some `override` items after the items that they name.
        late = {key: walk.override_of(key) for key in walk.unused_overrides() if key in listed}
        if late or not appended.isdisjoint(listed):
            appended -= set(listed)
            walk = self._run(files, {**late, **choices}, appended)
        for key in walk.unused_overrides():
            if key not in choices or choices[key][0]:
                hint = spelling_hint(key, listed) if listed else "to add the group, leave out `override`"
                problem = f"cannot override {key}: no `defaults` list has it"
                walk.problems.append(ConfigError(walk.nodes[key].where, problem, hint))
        options = {item.get_override_key(): None if item.is_deleted() else item.value for item in walk.groups}
        return DefaultsList(list(self._flatten(walk.tree, "", set())), options, appended, walk.problems)

    def _run(
        self,
        files: Sequence[ConfigFile],
        choices: Mapping[str, tuple[Option, SourceValue]],
        appended: set[str],
    ) -> "_Walk":
        def items(names: Sequence[str]) -> Iterator[InputDefault]:
            for key in names:
                group, at, package = key.partition("@")
                yield GroupItem(group=group, package=package if at else None).at(choices[key][1])

        self._source.root = [
            *items([group for group in keys.GROUPS if group in choices]),
            *(self._include(file) for file in files),
            *items([key for key in choices if key in appended]),
        ]
        walk = _Walk(self._source, choices)
        walk.run()
        return walk

    def _include(self, file: ConfigFile) -> FileItem:
        header = self._source.repository.package(file)
        package = None if header else "known_issues" if file.group == "known_issues" else "_global_"
        item = self._source.include(file, f"/{file.group}/" if file.group else "", package)
        return item.at(SourceValue(None, self._source.repository.display_name(file.path)))

    def _flatten(self, tree: DefaultsTreeNode, owner: str, seen: set[Any]) -> Iterator[Included]:
        """Yield the files of a tree. `seen` keeps a base from being merged again over what extends it."""
        repository, node = self._source.repository, tree.node
        for child in tree.children or ():
            if isinstance(child, DefaultsTreeNode):
                item = child.node
                if isinstance(item, FileItem) and item.file:
                    if (key := (item.file, item.get_final_package())) not in seen:
                        seen.add(key)
                        yield from self._flatten(child, owner or item.file.group or PRIMARY, seen)
                else:
                    yield from self._flatten(child, _owner(item, owner), set())
            elif isinstance(child, GroupItem) and child.package == _CHOICE_PACKAGE and child.choice:
                entries = {str(child.group).lstrip("/"): child.choice}
                fragment = self._fragments.setdefault(id(child.choice), Fragment("", entries))
                yield Included(fragment, owner, None, "", child.overrides_choice, child.optional)
            elif child.is_self() and (file := self._source.find(node.get_config_path())):
                package = node.get_final_package()
                if (file, package) not in self._fragments:
                    chosen_at = getattr(node, "node", SourceValue(None, "command line"))
                    self._fragments[file, package] = repository.fragment(file, package, chosen_at.where)
                yield Included(self._fragments[file, package], owner, file, package)


def _owner(item: InputDefault, parent_owner: str) -> str:
    """Return which part of the order of precedence an item's file belongs to."""
    if not parent_owner:
        group = item.get_group_path()
        return group if group in keys.GROUPS and item.package is None else OWN
    is_fixed = isinstance(item, FileItem) and "${" not in item.node.value
    return parent_owner if is_fixed or parent_owner in keys.GROUPS else OWN


class _Repository(config_repository.ConfigRepository):
    def __init__(self, source: FileSource) -> None:
        self.sources = [source]

    def load_config(self, config_path: str) -> ConfigResult | None:
        (source,) = self.sources
        return source.load_config(config_path) if source.is_config(config_path) else None


class _Walk(hydra_defaults.Overrides):
    """One run of Hydra over the lists. Hydra asks this object about each item, which shows where it is."""

    def __init__(self, source: FileSource, choices: Mapping[str, tuple[Option, SourceValue]]) -> None:
        self._source, self._repository = source, _Repository(source)
        super().__init__(self._repository, [])
        self.tree = DefaultsTreeNode(node=ConfigDefault(path=ROOT, primary=True))
        self.groups: list[GroupItem] = []
        self.problems: list[ConfigError] = []
        self.nodes = {key: node for key, (_, node) in choices.items()}  # Where each override was written.
        self._visited: list[Located] = []
        for key, (option, _) in choices.items():
            self.override_choices[key] = option if isinstance(option, str | None) else list(option)
            self.override_metadata[key] = hydra_defaults.OverrideMetadata(external_override=True)
            if key in keys.GROUPS and isinstance(option, str):
                self.known_choices[key] = option

    def run(self) -> None:
        try:
            hydra_defaults._create_defaults_tree(self._repository, self.tree, True, True, False, self)
        except RecursionError:
            raise self._explain_overflow() from None
        except (HydraException, OmegaConfBaseException) as error:
            last = self._visited[-1]
            message = " ".join(str(error).split())
            raise ConfigError(last.node.where, message[:1].lower() + message[1:]) from None
        self.problems[:0] = [
            ConfigError(item.node.where, item.problem) for item in self._visited if item.problem
        ]

    def unused_overrides(self) -> list[str]:
        return [key for key, metadata in self.override_metadata.items() if not metadata.used]

    def override_of(self, key: str) -> tuple[Option, SourceValue]:
        return self.override_choices[key], self.nodes[key]

    def add_override(self, parent_config_path: str, default: Any) -> None:
        self.nodes.setdefault(default.get_override_key(), default.node)
        super().add_override(parent_config_path, default)

    def is_overridden(self, default: InputDefault) -> bool:
        """Hydra calls this once it knows the item's package, and before it loads the item's file."""
        if not isinstance(default, GroupItem):
            return False
        if default.choice and _is_in_usual_place(default):
            # The choice keeps its place in the tree, but the option is loaded by the root's item.
            default.value, default.package = None, _CHOICE_PACKAGE
            return False
        self.groups.append(default)
        if is_overridden := super().is_overridden(default):
            default.node, default.optional = self.nodes[default.get_override_key()], False
        return is_overridden

    def is_deleted(self, default: InputDefault) -> bool:
        """Hydra calls this for every file that it is about to load. A missing one is noted and left out."""
        if default.primary:
            return False
        item: Any = default
        if not isinstance(default, Located):  # Hydra made this item from a list of options.
            item = next(group for group in reversed(self.groups) if _lists(group, default))
        self._visited.append(item)
        if len(self._visited) > _MAX_ITEMS:
            raise self._explain_overflow()
        if default.get_name() is None or default.is_optional() or item.problem:
            return False
        if default.is_missing() or not self._source.is_config(default.get_config_path()):
            self.problems.append(self._explain_missing(default, item.node))
            default.optional = True  # type: ignore[attr-defined]
        return False

    def _explain_missing(self, default: InputDefault, node: SourceValue) -> ConfigError:
        repository, group, name = self._source.repository, default.get_group_path(), str(default.get_name())
        if default.is_missing():
            problem = f"{default.get_override_key()} is ???, so it needs an option"
            return ConfigError(node.where, problem, spelling_hint("", repository.names(group)))
        if group and not repository.names(group):
            hint = spelling_hint(group, repository.groups())
            return ConfigError(node.where, f"there is no group {group!r}", hint)
        return repository.missing(group, name, node)

    def _explain_overflow(self) -> ConfigError:
        repository = self._source.repository
        edges: dict[tuple[Any, Any], Located] = {}
        sorter: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
        for item in self._visited:
            is_file = isinstance(item, FileItem) or (isinstance(item, GroupItem) and item.is_name())
            if is_file and (file := self._source.find(item.get_config_path())):  # type: ignore[attr-defined]
                edges[item.parent, file] = item
                sorter.add(file, item.parent)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            files = error.args[1]
            circle = " -> ".join(repository.display_name(file.path) for file in files)
            where = edges[files[-2], files[-1]].node.where
            return ConfigError(where, f"`defaults` lists include each other in a circle: {circle}")
        problem = (
            f"`defaults` lists include each other in a circle, or exceed the limit of {_MAX_ITEMS:,} items"
        )
        return ConfigError(self._visited[-1].node.where, problem)


def _is_in_usual_place(item: GroupItem) -> bool:
    """Return whether an item chooses the cell's own option, and not one for a copy under another key."""
    group = item.parent.group if item.parent else ""
    home = group if group in ("known_issues", *keys.GROUPS) else ""
    return item.overrides_choice or str(item.parent_package).partition(".")[0] in ("", home)


def _lists(group: GroupItem, option: InputDefault) -> bool:
    paths = [f"{group.group}/{name}" for name in group.get_options()] if group.is_options() else []
    return getattr(option, "path", None) in paths and group.parent_base_dir == option.parent_base_dir
