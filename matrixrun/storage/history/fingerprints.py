"""Computes the key under which the history stores a cell. Stored histories depend on every detail of it."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from matrixrun.core.cell import Cell, assign
from matrixrun.core.config import CellConfig, Section
from matrixrun.core.identity_cache import IdentityCache
from matrixrun.core.pytest_result import PLANNED
from matrixrun.core.secrets import find_secrets, placeholder
from matrixrun.storage.history.records import CellHistory

# These keys affect how a cell is scheduled, retried and judged, and not what it does.
_IGNORED_KEYS = frozenset({"timeout", "retry", "estimate", "gates", "baseline"})
# The keys that stored hashes cover, by section. Any other key is hashed only if it is not at its default.
_ALWAYS_HASHED = {
    "": "driver model parallel engine ray_data vars env workload compare command function pytest environment"
    " start compile_cache resources",
    "model": "id revision heads kv_heads layers head_dim weights dtype needs_gpu",
    "parallel": "tp pp replicas",
    "workload": "task rows data sampling phases checks",
    "pytest": "tests args per test",
    "environment": "python packages paths preload",
    "resources": "gpus gpu_memory cpus memory",
}
_to_json = json.JSONEncoder(sort_keys=True).encode


class Fingerprints:
    """Hashes cells' configs. `unmasked` has the real cells, by key, of a run whose own are masked."""

    def __init__(
        self, environ: Mapping[str, str] = os.environ, unmasked: Mapping[str, Cell] | None = None
    ) -> None:
        secrets = find_secrets(environ)
        self._unmasked = unmasked or {}
        # Cells share most sections of their configs, so each section is processed once.
        self._serializer = functools.cache(
            lambda key: IdentityCache(functools.partial(_serialize, secrets, key))
        )
        self._model_filter = functools.cache(
            lambda inferred: IdentityCache(functools.partial(_model_as_written, inferred))
        )

    def compute(self, cell: Cell) -> str:
        """Return the cell's key in the history.

        It does not depend on timeouts, the retry policy, the estimate, the values of secrets, `${now:}`,
        or what was read from the model's files. It depends on `compile_cache` only where that is an axis.
        """
        return self._hash(self._config_as_written(cell))

    def find(self, cell: Cell, known: Mapping[str, CellHistory]) -> CellHistory | None:
        """Return the cell's history. A cell that is new to `auto` inherits that of its whole-GPU form."""
        config = self._config_as_written(cell)
        found = known.get(self._hash(config))
        if found is None and config.resources.gpu_memory == "auto":
            return known.get(self._hash(config.with_value("resources.gpu_memory", None)))
        return found

    def _config_as_written(self, cell: Cell) -> CellConfig:
        cell = self._unmasked.get(cell.key, cell)
        configured = dict(cell.config)
        for key, written in cell.volatile.items():
            configured = dict(assign(configured, key, written))
        if "compile_cache" not in cell.axes:
            configured.pop("compile_cache", None)
        model = CellConfig(configured).model.raw
        if cell.inferred or "shape" in model:
            configured["model"] = self._model_filter(cell.inferred)(model)
        if {PLANNED, "marks"} & (pytest := configured.get("pytest", {})).keys():
            configured["pytest"] = {
                key: value for key, value in pytest.items() if key not in (PLANNED, "marks")
            }
        return CellConfig(configured)

    def _hash(self, config: CellConfig) -> str:
        texts = sorted([self._serializer(key)(value) for key, value in config.raw.items()])
        return hashlib.sha256("".join(texts).encode()).hexdigest()[:20]


def _model_as_written(inferred: tuple[str, ...], model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model section without the values that were read from the model's files."""
    return {
        key: None if f"model.{key}" in inferred else value for key, value in model.items() if key != "shape"
    }


def _serialize(environment_secrets: Mapping[str, str], key: str, value: Any) -> str:
    section = _without_later_defaults({key: value}, CellConfig({}), "")
    if key in _IGNORED_KEYS or not section:
        return ""
    return _to_json(_without_secrets(section, {**environment_secrets, **find_secrets(section)}))


def _without_later_defaults(values: Mapping[str, Any], defaults: Section, path: str) -> dict[str, Any]:
    """Leave out the keys that an earlier release lacked, if they are at their defaults."""
    declared = {field.name for field in dataclasses.fields(defaults)}
    always_hashed, kept = _ALWAYS_HASHED.get(path, "").split(), {}
    for name, value in values.items():
        default = getattr(defaults, name) if name in declared else dataclasses.MISSING
        if isinstance(default, Section):
            value, default = _without_later_defaults(value, default, f"{path}.{name}".lstrip(".")), {}
        if name in always_hashed or value != default:
            kept[name] = value
    return kept


def _without_secrets(value: Any, secrets: Mapping[str, str]) -> Any:
    """Replace secrets with their names, in the input of the hash.

    `Masker` is not used here, because it also replaces escaped spellings, which would change stored keys.
    """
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
