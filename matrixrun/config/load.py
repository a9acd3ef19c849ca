"""The entry point of this package: turns command-line overrides into suites and the run's settings."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixrun.config import keys
from matrixrun.config.axis import require_within_limit
from matrixrun.config.interpolation import Resolver
from matrixrun.config.layer import Assignment, Layer, is_key, read_deletion, read_layer
from matrixrun.config.overrides import Override, override_key, parse_override
from matrixrun.config.repository import ConfigRepository
from matrixrun.config.search_path import SUFFIXES
from matrixrun.config.suite import RawSuite, read_suite
from matrixrun.config.value_types import TEXT
from matrixrun.core.cell import assign_path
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
    sources: tuple[RawSuite, ...]
    overrides: tuple[Override, ...]  # The overrides that change cells, one for each key.
    base: Layer  # The primary config, matrixrun.yaml.
    repository: ConfigRepository
    # The variables that `oc.env` reads in a cell.
    environ: Mapping[str, str] = dataclasses.field(default_factory=lambda: os.environ, repr=False)


def load(overrides: Sequence[str], *, multirun: bool, config_dirs: Sequence[Path], cwd: Path) -> LoadedConfig:
    """Read the suites that the overrides select. A sweep is an error unless `multirun` is set."""
    repository = ConfigRepository(config_dirs, cwd)
    # As in Hydra, the last override of a key wins.
    arguments = {standard_key(override_key(argument)): argument for argument in overrides}
    suite_override = (
        parse_override(arguments.pop("suite"), repository.names) if "suite" in arguments else None
    )
    sources = _read_suites(suite_override, repository)

    def list_options(key: str) -> list[str]:
        named = {name for source in sources for name in source.paired.get(key, ())}
        return repository.names(key) if key in keys.GROUPS else sorted(named)

    parsed: list[Override] = []
    for argument in arguments.values():
        parsed.append(parse_override(argument, list_options))
        sweep_lengths = {override.key: len(override.values) for override in parsed if override.sweep}
        require_within_limit(sweep_lengths, parsed[-1].where)
    run_overrides = [override for override in parsed if override.root in keys.RUN_ROOTS]
    cell_overrides = [override for override in parsed if override.root not in keys.RUN_ROOTS]
    for override in cell_overrides:
        _require_known_key(override, sources)
    base = repository.primary()
    settings = _merge_settings(base, sources, sum(map(_run_layer, run_overrides), Layer()), repository)
    sweeps = [override for override in (suite_override, *cell_overrides) if override and override.sweep]
    if sweeps and not multirun:
        hint = f"add -m (--multirun) to run every value, or quote a text: \"{sweeps[0].key}='a,b'\""
        raise ConfigError(sweeps[0].where, "this is a sweep over several values, and needs -m", hint)
    if suite_override is None and _ADHOC_KEYS.isdisjoint(override.key for override in cell_overrides):
        suites = ", ".join(repository.names("suite"))
        hint = f"write suite=NAME, or give a command, a function or a model\n  suites: {suites}"
        raise ConfigError("command line", "no suite is chosen", hint)
    _require_known_rules(cell_overrides, sources)
    return LoadedConfig(settings, sources, tuple(cell_overrides), base, repository)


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


def _require_known_key(override: Override, sources: Sequence[RawSuite]) -> None:
    name = override.key
    paired = tuple({axis: None for source in sources for axis in source.paired})
    if name == "case" and name not in paired:
        raise ConfigError(override.where, "the suite has no cases")
    is_section = name in keys.SECTIONS or override.root == "known_issues"
    if not (name in paired or (is_key(name) and is_section)):
        keys.require(name, override.where, ("suite", *paired))


def _require_known_rules(overrides: Sequence[Override], sources: Sequence[RawSuite]) -> None:
    """Fail if an override changes a rule that neither a suite nor the command line defines."""
    rule_overrides = [override for override in overrides if override.key.startswith("known_issues")]
    fields = sum(map(read_override, rule_overrides), Layer()).rules
    known = {raw.name for source in sources for raw in source.raw_rules}
    known |= {assignment.path[1] for assignment in fields if assignment.path[2:] == ("issue",)}
    for assignment in fields:
        if len(assignment.path) > 1 and (name := assignment.path[1]) not in known:
            assignment.node.fail(f"there is no rule {name!r}", spelling_hint(name, known))


def read_override(override: Override) -> Layer:
    """Return what the override sets with its first value."""
    if not override.values:
        return read_deletion(override.key, override.where)
    return read_layer({override.key: override.values[0]})


def _run_layer(override: Override) -> Layer:
    layer = read_override(override)
    return layer.require_cell_keys("swept") if override.sweep else layer


def _merge_settings(
    base: Layer, sources: Sequence[RawSuite], cli_layer: Layer, repository: ConfigRepository
) -> Settings:
    """Merge the run's keys. Later wins: the primary config, the cluster file, suites, the command line."""
    overridden = {assignment.key for assignment in cli_layer}
    from_suites: dict[str, Assignment] = {}
    for source in sources:
        last_by_key = {assignment.key: assignment for assignment in source.block.set}
        for key, assignment in last_by_key.items():
            if assignment.path[0] not in keys.RUN_ROOTS or key in overridden:
                continue
            if (other := from_suites.setdefault(key, assignment)).written != assignment.written:
                problem = f"{key} is {assignment.written!r} here but {other.written!r} at {other.node.where}"
                assignment.node.fail(problem, f"a run has one {key}: choose it on the command line")
    above_cluster = Layer.from_assignments(from_suites.values()) + cli_layer
    cluster = Layer()
    choice = (base + above_cluster).choices.get("cluster")
    if choice and (name := Resolver({}, {}).resolve(choice.value)):
        cluster = repository.option("cluster", name, choice.node)
        for assignment in (*cluster.values, *cluster.rules):
            assignment.node.fail(f"{assignment.key} is not a key of the run, so a cluster file cannot set it")
    return _apply_to_settings(Settings(), base + cluster + above_cluster)


def change_settings(settings: Settings, overrides: Sequence[str], allowed: Sequence[str]) -> Settings:
    """Apply overrides to the settings of a stored run. Only the `allowed` keys or sections may change."""
    parsed = [parse_override(argument, lambda key: ()) for argument in overrides]
    for override in parsed:
        if override.root not in allowed or override.key == "cluster":
            hint = f"these can: {', '.join(f'{key}.*' if key == 'cluster' else key for key in allowed)}"
            problem = f"{override.key} cannot be changed in a run that has begun"
            raise ConfigError(override.where, problem, hint)
    return _apply_to_settings(settings, sum(map(_run_layer, parsed), Layer()))


def _apply_to_settings(settings: Settings, layer: Layer) -> Settings:
    config = dataclasses.asdict(settings)
    for assignment in layer.run:
        config = assign_path(config, assignment.path, assignment.value)
    values = Resolver(config, {}).resolve(config)
    for name, value in values.items():
        if isinstance(value, dict):
            values[name] = dataclasses.replace(getattr(settings, name), **value)
    return Settings(**values)
