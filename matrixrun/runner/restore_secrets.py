"""Restores the secrets that a run's folder holds only as placeholders."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.core.rule import Rule
from matrixrun.core.secrets import env_var_name, find_secrets, placeholder_pattern
from matrixrun.matrix.expand import Matrix
from matrixrun.results.run import Run

_T = TypeVar("_T", Cell, Rule)


class SecretRestorer:
    """Finds each secret in the overrides, else in the current suite, else in the environment."""

    def __init__(self, run: Run) -> None:
        self.environ = dict(os.environ)  # The environment to run with.
        self._names = run.started.secrets
        self._placeholders = placeholder_pattern(self._names)
        self._given: set[str] = set()
        self._config_secrets: set[str] = set()  # The names of those that the restored cells hold.
        self._missing: dict[str, None] = {}

    def take_overrides(self, overrides: Sequence[str]) -> list[str]:
        """Move the secrets among the overrides to `environ`, where nodes find them, and return the rest."""
        remaining = []
        for override in overrides:
            key, _, value = override.lstrip("+").partition("=")
            names = [name for name in self._names if key in (name, env_var_name(name))]
            if not names:
                remaining.append(override)
            elif "${" not in value:
                quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
                self.environ[env_var_name(names[0])] = value[1:-1] if quoted else value
                self._given.add(names[0])
        return remaining

    def fill(self, text: str) -> str:
        """Replace placeholders from `environ`. Those with no value stay, and `require_all` reports them."""
        return self._placeholders.sub(self._lookup, text)

    def restore_cells(self, stored: Sequence[Cell], read_suites: Callable[[], Matrix]) -> tuple[Cell, ...]:
        """Return the stored cells with their secrets. The suites are read only if one has a placeholder."""
        # A secret that is missing from the arguments matters only if a cell needs it too.
        self._missing.clear()
        if not (self._names and any(self._placeholders.search(repr(cell)) for cell in stored)):
            return tuple(stored)
        fresh: dict[str, Cell] = {}
        # The suite may be missing or invalid by now. The environment may still have the secrets.
        with contextlib.suppress(ConfigError):
            fresh = {cell.key: cell for cell in read_suites().cells}
        cells = tuple(self._restore_cell(cell, fresh.get(cell.key, cell)) for cell in stored)
        self._config_secrets.update(name for cell in cells for name in find_secrets(cell.config))
        return cells

    def find_in_files(self, paths: Iterable[Path]) -> None:
        """Look up the environment's secrets that these files mask. `require_all` reports the missing."""
        for path in paths if self._names else ():
            # A missing file is reported by whatever reads it later.
            with contextlib.suppress(OSError):
                for match in self._placeholders.finditer(path.read_text(errors="replace")):
                    if match[1] not in self._config_secrets:
                        self._lookup(match)

    def require_all(self, where: str) -> None:
        """Raise ConfigError if a secret could not be restored."""
        if self._missing:
            variables = [env_var_name(name) for name in self._missing]
            raise ConfigError(
                where,
                f"secrets are never stored, and this run needs {', '.join(self._missing)} again",
                f"set {', '.join(variables)} in the environment",
            )

    def _restore_cell(self, stored: Cell, fresh: Cell) -> Cell:
        fresh_rules = {rule.name: rule for rule in fresh.rules}
        rules = (
            self._restore_fields(rule, fresh_rules.get(rule.name, rule), "when", "versions", "error")
            for rule in stored.rules
        )
        cell = dataclasses.replace(stored, rules=tuple(rules))
        return self._restore_fields(cell, fresh, "config", "patches", "axes", "groups")

    def _restore_fields(self, stored: _T, fresh: _T, *names: str) -> _T:
        fields = {name: self._restore(getattr(stored, name), getattr(fresh, name)) for name in names}
        return dataclasses.replace(stored, **fields)

    def _restore(self, stored: Any, fresh: Any) -> Any:
        """Restore a nested value. The suite's text is used where it differs only in the placeholders."""
        if isinstance(stored, Mapping):
            others = fresh if isinstance(fresh, Mapping) else {}
            return {key: self._restore(part, others.get(key)) for key, part in stored.items()}
        if isinstance(stored, list | tuple):
            items = dict(enumerate(fresh)) if isinstance(fresh, list | tuple) else {}
            return type(stored)(self._restore(part, items.get(index)) for index, part in enumerate(stored))
        if not (isinstance(stored, str) and self._placeholders.search(stored)):
            return stored
        parts = self._placeholders.split(stored)
        pattern = ".+".join(map(re.escape, parts[::2]))
        usable = (
            isinstance(fresh, str)
            and not self._placeholders.search(fresh)
            and self._given.isdisjoint(parts[1::2])
        )
        return fresh if usable and re.fullmatch(pattern, fresh, re.DOTALL) else self.fill(stored)

    def _lookup(self, match: re.Match[str]) -> str:
        name = match[1]
        # A password in a URL has no variable of its own.
        value = self.environ.get(env_var_name(name)) or (":" in name and find_secrets(self.environ).get(name))
        if not value:
            self._missing[name] = None
        return value or match[0]
