"""The name under which a config is remembered."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from matrixrun.core.cell import Config
from matrixrun.core.secrets import find_secrets, mask_of

# These say how patient a run is with a cell, not what the cell does.
_IGNORED = frozenset({"timeout", "retry", "estimate"})
_spell = json.JSONEncoder(sort_keys=True).encode


class _Section(NamedTuple):
    value: Any  # Kept, or its id could be given to another.
    text: str
    secrets: Mapping[str, str]


class Fingerprints:
    """Cells share most sections of their configs, so each section is read once."""

    def __init__(self) -> None:
        self._surroundings = find_secrets(os.environ)
        self._read: dict[tuple[str, int], _Section] = {}

    def of(self, config: Config) -> str:
        """The same whatever the timeouts, the retry policy, the estimate and the values of secrets."""
        texts = sorted([section.text for section in self._sections(config)])
        return hashlib.sha256("".join(texts).encode()).hexdigest()[:20]

    def secrets_of(self, config: Config) -> dict[str, str]:
        """With those of the environment."""
        own = {name: value for section in self._sections(config) for name, value in section.secrets.items()}
        return self._surroundings | own

    def _sections(self, config: Config) -> list[_Section]:
        read = self._read
        return [read.get((name, id(value))) or self._add(name, value) for name, value in config.items()]

    def _add(self, name: str, value: Any) -> _Section:
        secrets = find_secrets(part := {name: value})
        text = "" if name in _IGNORED else _spell(masked(part, self._surroundings | secrets))
        return self._read.setdefault((name, id(value)), _Section(value, text, secrets))


def masked(value: Any, secrets: Mapping[str, str]) -> Any:
    """Any JSON value, with the names of these secrets in place of their values."""
    if not secrets:
        return value
    if isinstance(value, dict):
        return {key: masked(inner, secrets) for key, inner in value.items()}
    if isinstance(value, list):
        return [masked(inner, secrets) for inner in value]
    if isinstance(value, str):
        found = [(name, secret) for name, secret in secrets.items() if secret in value]
        for name, secret in sorted(found, key=lambda pair: (-len(pair[1]), pair[0])):
            value = value.replace(secret, mask_of(name))
    return value
