"""From command-line overrides to the suites that they ask for and the settings of the run."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrixrun.config import keys
from matrixrun.config.axis import require_within_limit
from matrixrun.config.interpolation import Resolver
from matrixrun.config.layer import Assignment, Layer, deletion, is_key, put, read_layer
from matrixrun.config.library import Library
from matrixrun.config.overrides import Override, parse_override
from matrixrun.config.search import SUFFIXES
from matrixrun.config.suite import Source, read_suite
from matrixrun.config.values import TEXT
from matrixrun.core.errors import ConfigError, nearest
from matrixrun.core.settings import Settings

ADHOC = "adhoc"
_MAKE_A_CELL = ("command", "function", "model", "model.id", "driver", "pytest.tests", "pytest.test")


@dataclass(frozen=True)
class Request:
    """`overrides` are those that change cells, one for each key. `base` is the primary config."""

    settings: Settings
    sources: tuple[Source, ...]
    overrides: tuple[Override, ...]
    base: Layer
    library: Library


def load(overrides: Sequence[str], *, multirun: bool, config_dirs: Sequence[Path], cwd: Path) -> Request:
    library = Library(config_dirs, cwd)
    # As in Hydra, the last word on a key stands.
    arguments = {each.lstrip("+~").partition("=")[0]: each for each in overrides}
    chosen = parse_override(arguments.pop("suite"), library.names) if "suite" in arguments else None
    sources = _sources(chosen, library)

    def options(key: str) -> list[str]:
        named = {name for source in sources for name in source.paired.get(key, ())}
        return library.names(key) if key in keys.GROUPS else sorted(named)

    parsed: list[Override] = []
    for argument in arguments.values():
        parsed.append(parse_override(argument, options))
        require_within_limit({each.key: len(each.values) for each in parsed if each.sweep}, parsed[-1].where)
    run = [each for each in parsed if each.key.partition(".")[0] in keys.RUN_ROOTS]
    changes = [each for each in parsed if each.key.partition(".")[0] not in keys.RUN_ROOTS]
    for each in changes:
        _require_key(each, sources)
    base = library.primary()
    settings = _settings(base, sources, sum(map(_run_layer, run), Layer()), library)
    if sweep := next((each for each in (chosen, *changes) if each and each.sweep and not multirun), None):
        hint = (
            f"add -m (--multirun) to run every value; for one text with commas, write \"{sweep.key}='a,b'\""
        )
        raise ConfigError(sweep.where, "this is a sweep over several values, and needs -m", hint)
    if chosen is None and not any(each.key in _MAKE_A_CELL for each in changes):
        suites = ", ".join(library.names("suite"))
        hint = f"write suite=NAME, or give a command, a function or a model\n  suites: {suites}"
        raise ConfigError("command line", "no suite is chosen", hint)
    _require_rules(changes, sources)
    return Request(settings, sources, tuple(changes), base, library)


def _sources(chosen: Override | None, library: Library) -> tuple[Source, ...]:
    if chosen is None or not chosen.values:
        return (read_suite(ADHOC, None, library),)
    paths: dict[str, Path] = {}
    for node in chosen.values:
        text = TEXT.read(node, "suite")
        path = library.require("suite", node, text)
        name = path.stem if text.lower().endswith(SUFFIXES) or text.startswith(("/", ".")) else text
        if paths.setdefault(name, path) != path:
            node.fail(f"two suites are named {name}: {paths[name]} and {path}", "rename one")
    return tuple(read_suite(name, path, library) for name, path in paths.items())


def _require_key(override: Override, sources: Sequence[Source]) -> None:
    name = override.key
    paired = tuple({axis: None for source in sources for axis in source.paired})
    if name == "case" and name not in paired:
        raise ConfigError(override.where, "the suite has no cases")
    is_section = name in keys.SECTIONS or name.partition(".")[0] == "known_issues"
    if not (name in paired or (is_key(name) and is_section)):
        keys.require(name, override.where, ("suite", *paired))


def _require_rules(changes: Sequence[Override], sources: Sequence[Source]) -> None:
    """A rule that the command line changes is in one of the suites, unless the command line defines it."""
    fields = [
        each
        for override in changes
        if override.key.startswith("known_issues")
        for each in layer_of_override(override).rules
    ]
    known = {draft.name for source in sources for draft in source.drafts}
    known |= {each.path[1] for each in fields if each.path[2:] == ("issue",)}
    for each in fields:
        if len(each.path) > 1 and each.path[1] not in known:
            each.node.fail(f"there is no rule {each.path[1]!r}", nearest(each.path[1], known))


def layer_of_override(override: Override) -> Layer:
    """What the override sets with its first value."""
    if not override.values:
        return deletion(override.key, override.where)
    return read_layer({override.key: override.values[0]})


def _run_layer(override: Override) -> Layer:
    layer = layer_of_override(override)
    return layer.for_cells("swept") if override.sweep else layer


def _settings(base: Layer, sources: Sequence[Source], given: Layer, library: Library) -> Settings:
    """Later wins: the primary config, the cluster's file, the suites, the command line."""
    written = [source.block.set for source in sources]
    pinned = {each.key for each in given}
    shared: dict[str, Assignment] = {}
    for layer in written:
        last = {each.key: each for each in layer if each.path[0] in keys.RUN_ROOTS and each.key not in pinned}
        for key, each in last.items():
            if (other := shared.setdefault(key, each)).written != each.written:
                problem = f"{key} is {each.written!r} here but {other.written!r} at {other.node.where}"
                each.node.fail(problem, f"a run has one {key}: choose it on the command line")
    upper = Layer.of(shared.values()) + given
    cluster = Layer()
    if (choice := (base + upper).choices.get("cluster")) and (name := Resolver({}, {}).resolve(choice.value)):
        cluster = library.option("cluster", name, choice.node)
        for each in (*cluster.values, *cluster.rules):
            each.node.fail(f"{each.key} is not a key of the run, so it cannot be in a cluster file")
    return _changed(Settings(), base + cluster + upper)


def change_settings(settings: Settings, overrides: Sequence[str], allowed: Sequence[str]) -> Settings:
    """For a run whose cells are settled. `allowed` are the keys or sections that may still change."""
    parsed = [parse_override(argument, lambda key: ()) for argument in overrides]
    for each in parsed:
        if each.key.partition(".")[0] not in allowed or each.key == "cluster":
            hint = f"these can: {', '.join(f'{key}.*' if key == 'cluster' else key for key in allowed)}"
            raise ConfigError(each.where, f"{each.key} cannot be changed in a run that has begun", hint)
    return _changed(settings, sum(map(_run_layer, parsed), Layer()))


def _changed(settings: Settings, layer: Layer) -> Settings:
    config = dataclasses.asdict(settings)
    for each in layer.run:
        config = put(config, each.path, each.value)
    values: Mapping[str, Any] = Resolver(config, {}).resolve(config)
    defaults = Settings()
    fields: dict[str, Any] = {
        name: type(getattr(defaults, name))(**value) if isinstance(value, dict) else value
        for name, value in values.items()
    }
    return Settings(**fields)
