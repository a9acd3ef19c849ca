"""The entry point of this package: turns command-line overrides into suites and the run's settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixrun.config import hydra_keys, keys
from matrixrun.config.axis import require_within_limit
from matrixrun.config.compose import Composition
from matrixrun.config.interpolation import RunContext
from matrixrun.config.layer import (
    Assignment,
    Layer,
    is_key,
    is_run_key,
    read_deletion,
    read_layer,
    require_key,
)
from matrixrun.config.overrides import Override, latest_overrides, override_key, parse_override
from matrixrun.config.project_keys import NO_PROJECT_KEYS, ProjectKeys
from matrixrun.config.repository import ConfigRepository, open_repository
from matrixrun.config.run_settings import apply_to_settings, compose_for_run, merge_settings
from matrixrun.config.search_path import SUFFIXES
from matrixrun.config.suite import RawSuite, read_suite
from matrixrun.config.value_types import TEXT
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.settings import Settings

_ADHOC_SUITE = "adhoc"
# Overriding any of these keys is enough to make a cell without a suite.
_ADHOC_KEYS = {"command", "function", "model", "model.id", "driver", "pytest.tests", "pytest.test"}


@dataclass(frozen=True)
class LoadedConfig:
    """Everything that is needed to expand suites into cells."""

    settings: Settings
    suites: tuple[RawSuite, ...]
    overrides: tuple[Override, ...]  # The overrides that change cells, one for each key.
    # By suite, the composition that the settings were read from. It has no options that vary between cells.
    compositions: Mapping[str, Composition]
    cluster: Layer  # What the chosen option of the group `cluster` sets.
    repository: ConfigRepository
    context: RunContext


def load(overrides: Sequence[str], *, multirun: bool, config_dirs: Sequence[Path], cwd: Path) -> LoadedConfig:
    """Read the suites that the overrides select. A sweep is an error unless `multirun` is set."""
    repository = open_repository(overrides, config_dirs, cwd)
    project, context = repository.keys, RunContext(repository.cwd)
    suite_arguments = [argument for argument in overrides if override_key(argument) == "suite"]
    suite_override = parse_override(suite_arguments[-1], repository.names) if suite_arguments else None
    suites = _read_suites(suite_override, repository)

    def list_options(key: str) -> list[str]:
        named = {name for suite in suites for name in suite.paired.get(key, ())}
        if not named and project.is_group(key):
            return repository.names(key.partition("@")[0])
        return sorted(named)

    parsed: list[Override] = []

    def add(override: Override) -> None:
        if not is_run_key(override.key):
            _require_known_key(override, suites, project)
        parsed.append(override)
        require_within_limit({item.key: len(item.values) for item in parsed if item.sweep}, override.where)

    arguments = [argument for argument in overrides if argument not in suite_arguments]
    for override in latest_overrides(arguments, list_options):
        add(override)
    given = {standard_key(override.key) for override in parsed}
    run_keys = _all_run_keys(suites, parsed, project)
    hydra_keys.require_supported(run_keys)
    if multirun := hydra_keys.asks_for_multirun(run_keys) or multirun:
        for key, entry in hydra_keys.sweeper_params(run_keys).items():
            if standard_key(key.lstrip("+~")) not in given:
                add(hydra_keys.as_override(key, entry, list_options))
    cell_overrides = [override for override in parsed if not is_run_key(override.key)]
    settings, cluster, compositions = merge_settings(
        suites, _run_layer(parsed, project), _choices(parsed, suites, project), context
    )
    sweeps = [override for override in (suite_override, *cell_overrides) if override and override.sweep]
    if sweeps and not multirun:
        hint = f"add -m (--multirun) to run every value, or quote a text: \"{sweeps[0].key}='a,b'\""
        raise ConfigError(sweeps[0].where, "this is a sweep over several values, and needs -m", hint)
    named = {override.key for override in cell_overrides}
    chooses_own_option = any(project.is_group(key) for key in named.difference(keys.GROUPS))
    if suite_override is None and _ADHOC_KEYS.isdisjoint(named) and not chooses_own_option:
        available = ", ".join(repository.names("suite"))
        hint = f"write suite=NAME, or give a command, a function or a model\n  suites: {available}"
        raise ConfigError("command line", "no suite is chosen", hint)
    _require_known_rules(cell_overrides, suites)
    return LoadedConfig(settings, suites, tuple(cell_overrides), compositions, cluster, repository, context)


def _read_suites(override: Override | None, repository: ConfigRepository) -> tuple[RawSuite, ...]:
    if override is None or not override.values:
        return (read_suite(_ADHOC_SUITE, None, repository),)
    paths: dict[str, Path] = {}
    for node in override.values:
        text = TEXT.read(node, "suite")
        path = repository.require("suite", node, text)
        name = path.stem if text.lower().endswith(SUFFIXES) or text.startswith(("/", ".")) else text
        if paths.setdefault(name, path) != path:
            node.fail(f"two suites are named {name}: {paths[name]} and {path}", "rename one")
    return tuple(read_suite(name, path, repository) for name, path in paths.items())


def _require_known_key(override: Override, suites: Sequence[RawSuite], project: ProjectKeys) -> None:
    name = override.key
    paired = tuple({axis: None for suite in suites for axis in suite.paired})
    if name == "case" and name not in paired:
        raise ConfigError(override.where, "the suite has no cases")
    is_section = name in keys.SECTIONS or override.root == "known_issues"
    if not (name in paired or project.is_group(name) or (is_key(name) and is_section)):
        require_key(name, override.where, project, ("suite", *paired))


def _require_known_rules(overrides: Sequence[Override], suites: Sequence[RawSuite]) -> None:
    """Fail if an override changes a rule that neither a suite nor the command line defines."""
    rule_overrides = [override for override in overrides if override.key.startswith("known_issues")]
    fields = sum(map(read_override, rule_overrides), Layer()).rules
    known = {raw.name for suite in suites for raw in suite.raw_rules}
    known |= {assignment.path[1] for assignment in fields if assignment.path[2:] == ("issue",)}
    for assignment in fields:
        if len(assignment.path) > 1 and (name := assignment.path[1]) not in known:
            assignment.node.fail(f"there is no rule {name!r}", spelling_hint(name, known))


def read_override(override: Override, project: ProjectKeys = NO_PROJECT_KEYS) -> Layer:
    """Return what the override sets with its first value."""
    if not override.values:
        return read_deletion(override.key, override.where, project, override.expected)
    return read_layer({override.key: override.values[0]}, project)


def _run_layer(overrides: Sequence[Override], project: ProjectKeys = NO_PROJECT_KEYS) -> Layer:
    """Return what the overrides set for the whole run."""
    layer = Layer()
    for override in overrides:
        if is_run_key(override.key):
            found = read_override(override, project)
            layer += found.require_cell_keys("swept") if override.sweep else found
    return layer


def _choices(overrides: Sequence[Override], suites: Sequence[RawSuite], project: ProjectKeys) -> Layer:
    """Return the choices that the overrides make for every cell. A group that is swept has no option."""
    paired = {name for suite in suites for name in suite.paired}
    layer = Layer()
    for override in overrides:
        if override.key not in paired and project.is_group(override.key):
            fixed = dataclasses.replace(override, values=()) if override.sweep else override
            layer += Layer(read_override(fixed, project).choices)
    return layer


def _all_run_keys(
    suites: Sequence[RawSuite], overrides: Sequence[Override], project: ProjectKeys
) -> list[Assignment]:
    """Return the assignments to keys of the run, with the lowest precedence first, except the cluster's."""
    choices = _choices(overrides, suites, project)
    compositions = [compose_for_run(suite, choices) for suite in suites]
    layers = [compositions[0].primary, *(composition.own for composition in compositions)]
    layers += [*(suite.block.set for suite in suites), _run_layer(overrides, project)]
    return [assignment for layer in layers for assignment in layer.run]


def change_settings(settings: Settings, overrides: Sequence[str], allowed: Sequence[str]) -> Settings:
    """Apply overrides to the settings of a stored run. Only the `allowed` keys or sections may change."""
    parsed = [parse_override(argument, lambda key: ()) for argument in overrides]
    for override in parsed:
        if override.root not in allowed or override.key == "cluster":
            hint = f"these can: {', '.join(f'{key}.*' if key == 'cluster' else key for key in allowed)}"
            problem = f"{override.key} cannot be changed in a run that has begun"
            raise ConfigError(override.where, problem, hint)
    return apply_to_settings(settings, _run_layer(parsed), RunContext(Path.cwd()))
