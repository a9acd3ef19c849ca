"""The groups and the top-level keys that a project adds to the built-in ones."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from matrixrun.config import keys
from matrixrun.config.value_types import AS_TYPED

_RESERVED = frozenset({"suite", "suites", "case", "known_issues", "causes", "hydra", "gpu"})
_GROUP = re.compile(r"([\w-]+)((?:/[\w-]+)*)(?:@[\w.-]*)?")


@dataclass(frozen=True)
class ProjectKeys:
    """Recognises what a project's folders define. Any other unknown name is still a mistake."""

    has_folder: Callable[[str], bool] = lambda group: False  # Whether the group has a folder of options.
    has_package: Callable[[str], bool] = lambda root: False  # Whether a file is placed under this key.
    list_groups: Callable[[], list[str]] = list  # For hints.

    def is_group(self, name: str) -> bool:
        """Return whether the name, such as `dataset`, `db/engine` or `engine@vars.draft`, takes an option."""
        if name in keys.GROUPS:
            return True
        found = _GROUP.fullmatch(name)
        if found is None or found[1] in _RESERVED or (name in keys.KEYS and not keys.KEYS[name].is_open):
            return False
        return self.has_folder(found[1] + found[2])

    def find(self, name: str) -> keys.Key | None:
        """Return the key of the project's that a dotted name is an entry of. It is read like `vars`."""
        root, *rest = name.split(".")
        if root in keys.ROOTS or root in _RESERVED or not (all(rest) and re.fullmatch(r"[\w-]+", root)):
            return None
        is_known = self.has_folder(root) or self.has_package(root)
        return keys.Key(f"{root}.**", AS_TYPED, {}, "") if is_known else None

    def __contains__(self, name: str) -> bool:
        return self.is_group(name) or self.find(name) is not None


NO_PROJECT_KEYS = ProjectKeys()
