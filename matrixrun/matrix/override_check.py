"""Rejects an override of something that no cell has, as Hydra does, since it is most likely misspelt."""

from collections.abc import Collection, Sequence

from matrixrun.config import keys
from matrixrun.config.conditions import dotted_items
from matrixrun.config.layer import keys_overlap
from matrixrun.config.load import LoadedConfig
from matrixrun.config.overrides import Override
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.matrix.build import CellBuilder


def require_overridden_keys_exist(loaded: LoadedConfig, builders: Sequence[CellBuilder]) -> None:
    """Check each `~key`, and each override of a project's own key that has no `+`."""
    project = loaded.repository.keys
    listed = {group for builder in builders for found in builder.base_configs for group in found.listed}
    known = {*keys.GROUPS, *keys.KEYS, *listed, *(name for suite in loaded.suites for name in suite.paired)}
    for override in loaded.overrides:
        name = override.key
        if override.adds or name in known:
            continue
        is_checked = not override.values if keys.find(name) else name in project
        if not is_checked or name in (assigned := _assigned_keys(loaded, builders)):
            continue
        if override.values and project.is_group(name) and not isinstance(override.values[0].value, dict):
            _require_no_other_package(override, listed)
        elif not any(keys_overlap(key, name) and not project.is_group(key) for key in assigned):
            hint = spelling_hint(name, assigned)
            hint += f"\n  to add it, write +{name}" if override.values else ""
            raise ConfigError(override.where, f"nothing sets {name}", hint)


def _require_no_other_package(override: Override, listed: Collection[str]) -> None:
    """A group can be added without `+`, unless the override may have been meant for `group@package`."""
    group = override.key.partition("@")[0]
    if others := [name for name in listed if name.partition("@")[0] == group and name not in keys.GROUPS]:
        hint = f"{spelling_hint(override.key, others)}\n  to add it, write +{override.key}"
        raise ConfigError(override.where, f"no `defaults` list has {override.key}", hint)


def _assigned_keys(loaded: LoadedConfig, builders: Sequence[CellBuilder]) -> set[str]:
    """Return the keys that an option, `set`, `adjust`, an axis or a row of `include` assigns."""
    layers = [base.layer for builder in builders for base in builder.base_configs.values()]
    layers += [adjustment.layer for builder in builders for adjustment in builder.grid.adjust]
    assigned = {assignment.key for layer in layers for assignment in layer}
    for suite in loaded.suites:
        for block in (suite.block, *suite.cases.values()):
            assigned.update(block.axes)
            assigned.update(name for row in block.include for name, _ in dotted_items(row.entries("a row")))
    return assigned
