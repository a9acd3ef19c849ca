"""Keeps secrets out of what is written, by masking values before any reporter sees them.

A reporter cuts, quotes and escapes its text, after which a secret could no longer be found in it.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from matrixrun.core import events
from matrixrun.core.cell import Cell, digest
from matrixrun.core.secrets import (
    env_var_name,
    find_secrets,
    is_plain_word,
    placeholder,
    secrets_in_words,
    spellings,
)

_T = TypeVar("_T")
# Fields that hold matrixrun's own words, or names by which events and files are found again. A password
# such as "failed" must not damage the journal. Ids are made without their secrets.
_KEPT = frozenset(
    {"ending", "stop", "action", "kind", "device", "unfit", "compile_cache", "shard", "facts", "metrics"}
    | {"path", "inferred"}
    | {"id", "suite", "name", "baseline", "rule", "workarounds", "log", "out", "stacks", "folder"}
)


def masked_label(axis: str, value: _T) -> _T | str:
    """An axis's value as an id shows it. A secret gives way to a short digest, which tells values apart."""
    named = any("${" not in each for each in find_secrets({axis: value}).values())
    from_environment = any(each in str(value) for each in _secrets_of_environment())
    return placeholder(digest(value)[:6]) if named or from_environment else value


@functools.cache
def _secrets_of_environment() -> tuple[str, ...]:
    """Less plain words. With POSTGRES_PASSWORD=postgres, ids and so shards would differ between machines."""
    return tuple(each for each in find_secrets(os.environ).values() if not is_plain_word(each))


class Secrets:
    """Those of the environment, of some arguments and of some cells. Each value has a name of its own."""

    def __init__(self, arguments: Iterable[str] = (), cells: Iterable[Cell] = ()) -> None:
        self._names: dict[str, str] = {}
        self._variables: set[str] = set()
        self._masks: dict[str, str] = {}  # By spelling, the longest first.
        # By identity, since cells share most of their configs. The original is held to keep its id taken.
        self._shared: dict[int, tuple[Any, Any]] = {}
        self.add(find_secrets(os.environ).items())
        self.add(secrets_in_words(arguments))
        seen: set[int] = set()
        for cell in cells:
            fresh = {key: part for key, part in cell.config.items() if id(part) not in seen}
            seen.update(id(part) for part in fresh.values() if not isinstance(part, str))
            for values in (fresh, cell.adjusted, *cell.patches.values()):
                self.add(find_secrets(values).items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._masks)

    def add(self, found: Iterable[tuple[str, str]]) -> None:
        for name, value in found:
            if value not in self._names:
                names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
                self._names[value] = next(each for each in names if env_var_name(each) not in self._variables)
                self._variables.add(env_var_name(self._names[value]))
                mask = placeholder(self._names[value])
                masks = {**dict.fromkeys(spellings(value), mask), **self._masks, value: mask}
                self._masks = dict(sorted(masks.items(), key=lambda pair: -len(pair[0])))

    def mask_start(self, started: events.RunStarted) -> events.RunStarted:
        for rule in (rule for suite in started.suites for rule in suite.rules):
            self.add(find_secrets(rule.set).items())
        self.add(find_secrets({"cluster.address": started.settings.cluster.address}).items())
        return dataclasses.replace(self.mask(started), secrets=tuple(self._names.values()))

    def mask_event(self, event: events.Event) -> events.Event:
        if isinstance(event, events.RunStarted):
            return self.mask_start(event)
        if not self._names or isinstance(event, events.AttemptStarted | events.CellFinished):
            return event
        masked: events.Event = self._mask(
            event, self._shared if isinstance(event, events.CellPlanned) else {}
        )
        return masked

    def mask(self, value: _T) -> _T:
        """Text, or any nest of dataclasses, mappings and lists. What holds no secret is not copied."""
        masked: _T = self._mask(value, {}) if self._names else value
        return masked

    def _mask(self, value: Any, done: dict[int, tuple[Any, Any]]) -> Any:
        if isinstance(value, str):
            return self._mask_text(value)
        if not value or isinstance(value, int | float):
            return value
        if id(value) not in done:
            done[id(value)] = value, self._mask_parts(value, done)
        return done[id(value)][1]

    def _mask_parts(self, value: Any, done: dict[int, tuple[Any, Any]]) -> Any:
        if isinstance(value, list | tuple):
            items = type(value)(self._mask(item, done) for item in value)
            return value if items == value else items
        if isinstance(value, dict | Mapping):
            parts: Iterable[tuple[str, Any]] = value.items()
        else:
            parts = [(name, getattr(value, name)) for name in value.__dataclass_fields__ if name not in _KEPT]
            parts = [(name, part) for name, part in parts if not (name == "cell" and isinstance(part, str))]
        changed = {key: new for key, part in parts if (new := self._mask(part, done)) is not part}
        if not changed:
            return value
        return {**value, **changed} if isinstance(value, Mapping) else dataclasses.replace(value, **changed)

    def _mask_text(self, text: str) -> str:
        for secret, mask in self._masks.items():
            if secret in text:
                # Piece by piece, so that a secret such as "password" is not found again in a mask.
                return mask.join(map(self._mask_text, text.split(secret)))
        return text
