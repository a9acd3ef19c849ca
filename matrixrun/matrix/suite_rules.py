"""Parses a suite's rules, with the changes that overrides and axes make to their fields."""

import functools
from collections.abc import Sequence

from matrixrun.config.layer import Assignment
from matrixrun.config.load import LoadedConfig, read_override
from matrixrun.config.rules import ParsedRule, apply_rule_changes, read_rule
from matrixrun.config.suite import RawSuite, read_suite
from matrixrun.core.errors import ConfigError, did_you_mean
from matrixrun.core.rule import Rule


class SuiteRules:
    """The rules of one suite. They are parsed once for each distinct set of changes."""

    def __init__(self, suite: RawSuite, loaded: LoadedConfig) -> None:
        self._suite = suite
        self._loaded = loaded
        self._cache: dict[tuple[Assignment, ...], tuple[ParsedRule, ...]] = {}

    def with_changes(self, changes: tuple[Assignment, ...]) -> tuple[ParsedRule, ...]:
        """Return the rules with these changes to their fields, in order of precedence."""
        if changes not in self._cache:
            self._cache[changes] = self._parse(changes)
        return self._cache[changes]

    def all(self) -> tuple[Rule, ...]:
        """Return the rules of the whole suite, and then those that only some of the built cells have."""
        changes = self._loaded.compositions[self._suite.name].primary.rules + self._suite.block.set.rules
        for override in self._loaded.overrides:
            if override.key.startswith("known_issues") and not override.sweep:
                changes += read_override(override).rules
        rules = {parsed.rule.name: parsed.rule for parsed in self.with_changes(changes)}
        for variant in self._cache.values():
            for parsed in variant:
                rules.setdefault(parsed.rule.name, parsed.rule)
        return tuple(rules.values())

    def _parse(self, changes: Sequence[Assignment]) -> tuple[ParsedRule, ...]:
        names = {raw.name for raw in self._suite.raw_rules}
        other_suites_names = {raw.name for suite in self._loaded.suites for raw in suite.raw_rules} - names
        rules = []
        for raw in apply_rule_changes(self._suite.raw_rules, changes):
            if "issue" not in raw.fields and raw.name in other_suites_names:
                continue  # The change is for a rule of another suite in this run.
            if not raw.fields.keys() & {"issue", "reason"} and (hint := did_you_mean(raw.name, names)):
                raise ConfigError(raw.where, f"there is no rule {raw.name!r} to change", hint)
            in_suite_file = raw.where.rpartition(":")[0] == self._suite.file
            is_axis = self._suite.paired.__contains__ if in_suite_file else self._is_paired_axis
            rules.append(read_rule(raw, is_axis, self._loaded.repository.keys))
        return tuple(rules)

    def _is_paired_axis(self, name: str) -> bool:
        """Look in all suites, since a shared rule may name a paired axis that only some of them have."""
        return name in self._suite.paired or name in self._all_paired_axes

    @functools.cached_property
    def _all_paired_axes(self) -> set[str]:
        repository = self._loaded.repository
        axes = {name for suite in self._loaded.suites for name in suite.paired}
        for name in repository.names("suite"):
            try:
                axes.update(read_suite(name, repository.find_path("suite", name), repository).paired)
            except ConfigError:
                continue  # A broken suite is reported when it is run or checked, and must not stop this one.
        return axes
