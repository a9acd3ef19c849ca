"""The name under which a config is remembered."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from matrixrun.core.cell import Cell, Config, assign
from matrixrun.core.secrets import find_secrets, placeholder
from matrixrun.storage.history.records import CellHistory

# These say how patient a run is with a cell, not what the cell does.
_IGNORED = frozenset({"timeout", "retry", "estimate"})
_spell = json.JSONEncoder(sort_keys=True).encode


class _Section(NamedTuple):
    value: Any  # Kept, or its id could be given to another.
    text: str


class Fingerprints:
    """Cells share most sections of their configs, so each section is read once."""

    def __init__(
        self, environ: Mapping[str, str] = os.environ, unmasked: Mapping[str, Cell] | None = None
    ) -> None:
        self._surroundings = find_secrets(environ)
        self._unmasked = unmasked or {}
        self._read: dict[tuple[str, int], _Section] = {}
        self._stated_models: dict[tuple[int, tuple[str, ...]], tuple[Any, Any]] = {}

    def of(self, cell: Cell) -> str:
        """Return the cell's key in the history.

        It does not depend on timeouts, the retry policy, the estimate, the values of secrets, or what was
        read from the model's files. It depends on `compile_cache` only where that is an axis.
        """
        return self._hash(self._stated(cell))

    def find(self, cell: Cell, known: Mapping[str, CellHistory]) -> CellHistory | None:
        """Return the cell's history. A cell that is new to `auto` inherits that of its whole-GPU form."""
        config = self._stated(cell)
        found = known.get(self._hash(config))
        if found is None and config["resources"]["gpu_memory"] == "auto":
            return known.get(self._hash(assign(config, "resources.gpu_memory", None)))
        return found

    def _stated(self, cell: Cell) -> Config:
        cell = self._unmasked.get(cell.key, cell)
        config, model = dict(cell.config), cell.config["model"]
        if "compile_cache" not in cell.axes:
            config.pop("compile_cache", None)
        if cell.inferred or "shape" in model:
            if (key := (id(model), cell.inferred)) not in self._stated_models:
                stated = {k: None if f"model.{k}" in cell.inferred else v for k, v in model.items()}
                stated.pop("shape", None)
                self._stated_models[key] = (model, stated)
            config["model"] = self._stated_models[key][1]
        return config

    def _hash(self, config: Config) -> str:
        texts = sorted([section.text for section in self._sections(config)])
        return hashlib.sha256("".join(texts).encode()).hexdigest()[:20]

    def _sections(self, config: Config) -> list[_Section]:
        read = self._read
        return [read.get((name, id(value))) or self._add(name, value) for name, value in config.items()]

    def _add(self, name: str, value: Any) -> _Section:
        secrets = find_secrets(part := {name: value})
        text = "" if name in _IGNORED else _spell(_without_secrets(part, self._surroundings | secrets))
        return self._read.setdefault((name, id(value)), _Section(value, text))


def _without_secrets(value: Any, secrets: Mapping[str, str]) -> Any:
    """Any JSON value, with the names of these secrets in place of their values."""
    if not secrets:
        return value
    if isinstance(value, dict):
        return {key: _without_secrets(inner, secrets) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_secrets(inner, secrets) for inner in value]
    if isinstance(value, str):
        found = [(name, secret) for name, secret in secrets.items() if secret in value]
        for name, secret in sorted(found, key=lambda pair: (-len(pair[1]), pair[0])):
            value = value.replace(secret, placeholder(name))
    return value
