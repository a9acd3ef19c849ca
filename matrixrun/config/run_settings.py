"""Merges the keys of the run, which all suites and cells share."""

import dataclasses
from collections.abc import Mapping, Sequence

from matrixrun.config import hydra_keys
from matrixrun.config.compose import Composition
from matrixrun.config.interpolation import Resolver, RunContext
from matrixrun.config.layer import Assignment, Layer, is_hydra_key
from matrixrun.config.merge import settle
from matrixrun.config.suite import RawSuite
from matrixrun.core.cell import assign_path
from matrixrun.core.settings import Settings


def compose_for_run(suite: RawSuite, overridden: Layer) -> Composition:
    """Compose with the options that all cells of a suite share."""
    blocks = (suite.block, *suite.cases.values())
    layers = [option.layer for block in blocks for axis in block.axes.values() for option in axis.options]
    layers += [block.set for block in suite.cases.values()]
    varied = {group: choice for layer in layers for group, choice in layer.choices.items()}
    without_option = {group: dataclasses.replace(choice, value=None) for group, choice in varied.items()}
    return suite.composer.compose({**suite.block.set.choices, **without_option, **overridden.choices})


def merge_settings(
    suites: Sequence[RawSuite], cli_layer: Layer, cli_choices: Layer, context: RunContext
) -> tuple[Settings, Layer, Mapping[str, Composition]]:
    """Return the settings, the choice of `cluster`, and each suite's composition.

    Later wins: the primary config, the cluster file, the project's own options, suites, the command line.
    """
    compositions = {suite.name: compose_for_run(suite, cli_choices) for suite in suites}
    overridden = {assignment.key for assignment in cli_layer}
    from_suites: dict[str, Assignment] = {}
    for suite in suites:
        for key, assignment in _run_keys(compositions[suite.name].own + suite.block.set).items():
            if key in overridden:
                continue
            if (other := from_suites.setdefault(key, assignment)).written != assignment.written:
                problem = f"{key} is {assignment.written!r} here but {other.written!r} at {other.node.where}"
                assignment.node.fail(problem, f"a run has one {key}: choose it on the command line")
    primary = compositions[suites[0].name].primary
    above_cluster = Layer.from_assignments(from_suites.values()) + cli_layer
    chosen = cluster = Layer()
    if choice := (primary + above_cluster).choices.get("cluster"):
        groups = compositions[suites[0].name].groups
        choice = suites[0].composer.follow(choice, Resolver(groups, {}, context, groups))
        chosen = Layer({"cluster": choice})
        composition = compose_for_run(suites[0], cli_choices + chosen)
        if choice.value and "cluster" not in composition.groups:
            raise next(error for error in composition.problems if error.where == choice.node.where)
        cluster = composition.cluster
        for assignment in (*cluster.values, *cluster.rules):
            assignment.node.fail(f"{assignment.key} is not a key of the run, so a cluster file cannot set it")
        hydra_keys.require_supported(cluster.run)
    return apply_to_settings(Settings(), primary + cluster + above_cluster, context), chosen, compositions


def require_same_run_keys(composition: Composition, of_run: Composition) -> None:
    """Fail if a cell's options would set the keys of the run differently than they were set."""
    hydra_keys.require_supported(composition.own.run)
    in_cell, in_run = (
        dict.fromkeys(item for item in _run_keys(found.own).values() if item not in found.primary.run)
        for found in (composition, of_run)
    )
    for assignment in (*in_cell, *in_run):
        if not (assignment in in_cell and assignment in in_run):
            Layer.from_assignments([assignment]).require_cell_keys("in an option that only some cells have")


def _run_keys(layer: Layer) -> dict[str, Assignment]:
    found = {item.key: item for item in layer.run if hydra_keys.acts(item.key)}
    return found | {group: choice for group, choice in layer.choices.items() if group == "cluster"}


def apply_to_settings(settings: Settings, layer: Layer, context: RunContext) -> Settings:
    config = dataclasses.asdict(settings)
    for assignment in layer.run:
        if is_hydra_key(assignment.key):
            continue
        for plain in settle(assignment, config, Resolver(config, {}, context).get):
            config = assign_path(config, plain.path, plain.value)
    values = Resolver(config, {}, context).resolve(config)
    for name, value in values.items():
        if isinstance(value, dict):
            values[name] = dataclasses.replace(getattr(settings, name), **value)
    return Settings(**values)
