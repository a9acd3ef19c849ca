"""Puts the files that Hydra selects into matrixrun's order of precedence, once for each choice of options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from matrixrun.config import keys
from matrixrun.config.interpolation import Deferred, Resolver
from matrixrun.config.layer import Assignment, Layer, keys_overlap
from matrixrun.config.plugins import SEARCHPATH
from matrixrun.config.repository import OWN, PRIMARY, ConfigFile, ConfigRepository, Included
from matrixrun.core.errors import ConfigError

if TYPE_CHECKING:
    from matrixrun.config.defaults_list import DefaultsList

Choices = Mapping[str, Assignment]

_MAX_PASSES = 20
_ORDER = (PRIMARY, "cluster", *keys.CELL_GROUPS, OWN, "suite")


@dataclass(frozen=True, eq=False)
class Composition:
    """Everything below a suite's `set`, for one choice of options. The layers are in order of precedence."""

    primary: Layer  # The files named matrixrun.yaml, and what they include.
    cluster: Layer
    built_in: Layer  # The options of model, parallel, engine and workload.
    own: Layer  # The options of the project's own groups, and the choices that those and the suite make.
    deferred: Choices  # The choices that depend on the cell, and so have not been followed.
    groups: Mapping[str, str]  # The option of each group that has one.
    listed: frozenset[str]  # The groups that are in a file's `defaults` list.
    included: Sequence[Included]  # In order of precedence.
    problems: Sequence[ConfigError]  # Why no cell can be built from it.


class Composer:
    """Composes the files under one suite."""

    def __init__(self, repository: ConfigRepository, suite: ConfigFile | None) -> None:
        self._repository = repository
        self._files = [*repository.primary_files(), *([suite] if suite else [])]
        self._cache: dict[tuple[Any, ...], Composition] = {}
        self._resolved: dict[tuple[Any, ...], DefaultsList] = {}

    def compose(self, choices: Choices) -> Composition:
        """Compose with these choices, which take precedence over those that the files make."""
        key = tuple((group, choice.value) for group, choice in choices.items())
        if key not in self._cache:
            self._cache[key] = self._compose(choices)
        return self._cache[key]

    def follow(self, choice: Assignment, resolver: Resolver) -> Assignment:
        """Return a choice with its interpolation resolved."""
        option = resolver.resolve(choice.value)
        is_absent = (
            choice.optional and isinstance(option, str) and not self._repository.find_path(choice.key, option)
        )
        return replace(choice, value=None if is_absent else option)

    def _compose(self, given: Choices) -> Composition:
        # An option may choose other options, so the lists are resolved until the choices stay the same.
        in_force: Choices = given
        by_options: dict[str, Assignment] = {}
        for _ in range(_MAX_PASSES):
            resolved = self._resolve(in_force)
            chosen = {**self._choices_of_files(resolved.included), **given}
            if _same({**chosen, **by_options}, in_force):
                self._add_choices_of_options(resolved.included, chosen, by_options)
            if _same(updated := {**chosen, **by_options}, in_force):
                return self._arrange(resolved, updated)
            in_force = updated
        raise ConfigError(list(in_force.values())[-1].node.where, "the options choose each other in a circle")

    def _resolve(self, choices: Choices) -> "DefaultsList":
        key = tuple((group, _option(choice)) for group, choice in choices.items())
        if key not in self._resolved:
            options = {group: (_option(choice), choice.node) for group, choice in choices.items()}
            self._resolved[key] = self._repository.defaults_resolver.resolve(self._files, options)
        return self._resolved[key]

    def _choices_of_files(self, included: Sequence[Included]) -> dict[str, Assignment]:
        """Later wins, but only `override` undoes what an option such as an experiment chose."""
        chosen: dict[str, Assignment] = {}
        by_own_option: set[str] = set()
        for item in included:
            if item.owner in keys.GROUPS or (item.owner == "suite" and item.file):
                continue
            for group, choice in self._layer(item).choices.items():
                if item.owner == OWN:
                    by_own_option.add(group)
                elif group in by_own_option and not item.overrides:
                    continue
                chosen[group] = choice
                if item.owner == PRIMARY and choice.value is None and group in keys.GROUPS:
                    del chosen[group]  # This only declares the group, so an option may still choose for it.
        return chosen

    def _add_choices_of_options(
        self, included: Sequence[Included], chosen: Choices, by_options: dict[str, Assignment]
    ) -> None:
        """Let the built-in groups' options choose for groups that nothing else decides. The first wins."""
        for owner in (*(group for group in keys.CELL_GROUPS if group in chosen), *by_options):
            layer = sum((self._layer(item) for item in included if item.owner == owner), Layer())
            for group, choice in layer.choices.items():
                if group not in chosen and choice.value is not None:
                    by_options.setdefault(group, choice)

    def _arrange(self, resolved: "DefaultsList", choices: Choices) -> Composition:
        layers = dict.fromkeys((PRIMARY, OWN, *keys.GROUPS), Layer())
        for item in resolved.included:
            if item.owner == "suite" and item.file:
                continue  # The suite's own entries are in its blocks.
            layer = self._layer(item)
            layers[OWN if item.owner == "suite" else item.owner] += layer
            if item.owner == PRIMARY:
                # As in Hydra, the primary config's keys beat the options that are listed before `_self_`.
                earlier = [assignment.key for assignment in layers[OWN] if not assignment.is_choice]
                layers[OWN] += Layer.from_assignments(
                    assignment
                    for assignment in layer
                    if not assignment.is_choice and any(keys_overlap(assignment.key, key) for key in earlier)
                )
            for assignment in layer.run:
                if assignment.key == SEARCHPATH and item.file not in self._files:
                    assignment.node.fail(f"{assignment.key} can be set only in conf/matrixrun.yaml")
        built_in = (layers[group].require_cell_keys(f"in a {group} file") for group in keys.CELL_GROUPS)
        return Composition(
            primary=layers[PRIMARY],
            cluster=layers["cluster"],
            built_in=sum(built_in, Layer()),
            own=layers[OWN],
            deferred={group: choice for group, choice in choices.items() if type(choice.value) is Deferred},
            groups={
                group: option if isinstance(option, str) else f"[{','.join(option)}]"
                for group, option in sorted(resolved.options.items(), key=lambda item: _rank(item[0]))
                if option and option != "???"
            },
            listed=frozenset(resolved.options.keys() - resolved.appended),
            included=sorted(resolved.included, key=lambda item: _ORDER.index(item.owner)),
            problems=resolved.problems,
        )

    def _layer(self, item: Included) -> Layer:
        layer = self._repository.read_fragment(item.fragment)
        if item.optional:
            return Layer({group: replace(choice, optional=True) for group, choice in layer.choices.items()})
        return layer


def _option(choice: Assignment) -> Any:
    return None if type(choice.value) is Deferred else choice.value


def _same(one: Choices, other: Choices) -> bool:
    return one.keys() == other.keys() and all(_option(one[key]) == _option(other[key]) for key in one)


def _rank(group: str) -> tuple[int, str]:
    return (keys.GROUPS.index(group) if group in keys.GROUPS else len(keys.GROUPS), group)
