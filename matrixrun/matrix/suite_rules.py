"""A suite's rules, as overrides and axes change them."""

import functools
from collections.abc import Sequence

from matrixrun.config.layer import Assignment
from matrixrun.config.load import LoadedConfig, read_override
from matrixrun.config.rules import ParsedRule, apply_rule_changes, read_rule
from matrixrun.config.suite import RawSuite, read_suite
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.rule import Rule


class SuiteRules:
    def __init__(self, source: RawSuite, request: LoadedConfig) -> None:
        self._source = source
        self._request = request
        self._read: dict[tuple[Assignment, ...], tuple[ParsedRule, ...]] = {}

    def under(self, changes: tuple[Assignment, ...]) -> tuple[ParsedRule, ...]:
        """The rules with these changes to their fields, in order of precedence."""
        if changes not in self._read:
            self._read[changes] = self._rules(changes)
        return self._read[changes]

    def all(self) -> tuple[Rule, ...]:
        """The rules as the whole suite has them, and then any that only some cells were given."""
        changes = self._request.base.rules + self._source.block.set.rules
        for override in self._request.overrides:
            if override.key.startswith("known_issues") and not override.sweep:
                changes += read_override(override).rules
        found = {each.rule.name: each.rule for each in self.under(changes)}
        for each in (each for known in self._read.values() for each in known):
            found.setdefault(each.rule.name, each.rule)
        return tuple(found.values())

    def _rules(self, changes: Sequence[Assignment]) -> tuple[ParsedRule, ...]:
        own = {draft.name for draft in self._source.raw_rules}
        elsewhere = {draft.name for source in self._request.sources for draft in source.raw_rules} - own
        rules = []
        for draft in apply_rule_changes(self._source.raw_rules, changes):
            if "issue" not in draft.fields and draft.name in elsewhere:
                continue
            if not draft.fields.keys() & {"issue", "reason"} and (
                hint := spelling_hint(draft.name, own)
            ).endswith("?"):
                raise ConfigError(draft.where, f"there is no rule {draft.name!r} to change", hint)
            is_own = draft.where.rpartition(":")[0] == self._source.file
            rules.append(read_rule(draft, self._source.paired.__contains__ if is_own else self._is_axis))
        return tuple(rules)

    def _is_axis(self, name: str) -> bool:
        """A rule that suites share may name a paired axis that only some of them have."""
        return name in self._source.paired or name in self._paired_anywhere

    @functools.cached_property
    def _paired_anywhere(self) -> set[str]:
        repository = self._request.repository
        found = {name for source in self._request.sources for name in source.paired}
        for name in repository.names("suite"):
            try:
                found.update(read_suite(name, repository.find("suite", name), repository).paired)
            except ConfigError:
                continue  # A broken suite is reported when it is run or checked, and stops no other.
        return found
