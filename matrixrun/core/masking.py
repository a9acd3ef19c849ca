"""Replaces secrets with placeholders, in text, in nested values and in byte streams."""

import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from matrixrun.core import events
from matrixrun.core.cell import Cell, digest
from matrixrun.core.secrets import (
    env_var_name,
    find_secrets,
    is_plain_word,
    placeholder,
    placeholder_pattern,
    secrets_in_words,
    spellings,
)

_T = TypeVar("_T")
# Masked copies by the id of their original. The original is kept too, so that its id is not reused.
Memo = dict[int, tuple[Any, Any]]
# These dataclass fields hold matrixrun's own words, or names by which events and files are looked up.
# A password such as "failed" must not damage the journal. Cell ids are made without secrets.
_UNMASKED_FIELDS = frozenset(
    {"ending", "stop", "action", "kind", "device", "unfit", "compile_cache", "shard", "facts", "metrics"}
    | {"path", "inferred", "state", "metric", "scores", "hardware", "workload", "cells", "commit"}
    | {"id", "suite", "name", "baseline", "rule", "workarounds", "log", "out", "stacks", "folder"}
)


class Masker:
    """A table of secrets. It masks every spelling of each, such as its JSON or URL encoding."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._values: dict[str, str] = {}  # By name.
        self._placeholders: dict[str, str] = {}  # By spelling, the longest first.
        for name, value in secrets.items():
            self.add(name, value)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the spellings."""
        return iter(self._placeholders)

    def add(self, name: str, value: str) -> None:
        self._values[name] = value
        mask = placeholder(name)
        table = {**dict.fromkeys(spellings(value), mask), **self._placeholders, value: mask}
        self._placeholders = dict(sorted(table.items(), key=lambda item: -len(item[0])))

    def mask_text(self, text: str) -> str:
        for spelling, mask in self._placeholders.items():
            if spelling in text:
                # The pieces are masked separately, so that "password" is not found in a placeholder.
                return mask.join(map(self.mask_text, text.split(spelling)))
        return text

    def unmask_text(self, text: str) -> str:
        """Put the secrets back, each in its plain spelling."""
        return placeholder_pattern(tuple(self._values)).sub(lambda match: self._values[match[1]], text)

    def unmask_json(self, text: str) -> str:
        """Put the secrets back into JSON text, where they are inside strings."""
        pattern = placeholder_pattern(tuple(self._values))
        return pattern.sub(lambda match: json.dumps(self._values[match[1]])[1:-1], text)

    def stream(self, *, same_length: bool = False) -> "StreamMasker":
        """Start masking a stream. `same_length` writes asterisks, which keeps a binary file's offsets."""
        table = {os.fsencode(spelling): os.fsencode(mask) for spelling, mask in self._placeholders.items()}
        return StreamMasker({secret: b"*" * len(secret) for secret in table} if same_length else table)

    def mask(self, value: _T, memo: Memo | None = None) -> _T:
        """Mask text, or nested dataclasses, mappings and lists. Parts with no secret are not copied."""
        masked: _T = self._mask(value, {} if memo is None else memo) if self._values else value
        return masked

    def _mask(self, value: Any, memo: Memo) -> Any:
        if isinstance(value, str):
            return self.mask_text(value)
        if not value or isinstance(value, int | float):
            return value
        if id(value) not in memo:
            memo[id(value)] = value, self._mask_container(value, memo)
        return memo[id(value)][1]

    def _mask_container(self, value: Any, memo: Memo) -> Any:
        if isinstance(value, list | tuple):
            items = type(value)(self._mask(item, memo) for item in value)
            return value if items == value else items
        is_mapping = isinstance(value, dict | Mapping)
        parts = value.items() if is_mapping else _maskable_fields(value)
        changed = {key: masked for key, part in parts if (masked := self._mask(part, memo)) is not part}
        if not changed:
            return value
        return {**value, **changed} if is_mapping else dataclasses.replace(value, **changed)


NO_SECRETS = Masker({})


def _maskable_fields(instance: Any) -> Iterator[tuple[str, Any]]:
    for name in instance.__dataclass_fields__:
        value = getattr(instance, name)
        is_cell_key = name == "cell" and isinstance(value, str)
        if name not in _UNMASKED_FIELDS and not is_cell_key:
            yield name, value


class StreamMasker:
    """Masks a stream of bytes, even where a secret is split between two chunks."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = replacements  # The longest secret first.
        self._pending = b""

    def feed(self, chunk: bytes) -> bytes:
        """Return the masked bytes so far, holding back an end that may be the start of a secret."""
        data = self._pending + chunk
        starts = (_partial_match_start(secret, data) for secret in self._replacements)
        return self._mask_up_to(data, min(starts, default=len(data)))

    def flush(self) -> bytes:
        """Return the bytes that were held back."""
        return self._mask_up_to(self._pending, len(self._pending))

    def _mask_up_to(self, data: bytes, limit: int) -> bytes:
        """Mask up to `limit`, or to the end of a secret that spans it, and hold back the rest."""
        parts, position = [], 0
        # A single pass, so that "password" is not found again in a placeholder.
        if present := [secret for secret in self._replacements if secret in data]:
            for match in re.finditer(b"|".join(map(re.escape, present)), data):
                if match.start() >= limit:
                    break
                parts += [data[position : match.start()], self._replacements[match[0]]]
                position = match.end()
        self._pending = data[max(limit, position) :]
        return b"".join([*parts, data[position:limit]])


def _partial_match_start(secret: bytes, data: bytes) -> int:
    """Return the offset from which `data` is a prefix of the secret, or else the length of `data`."""
    offset = max(len(data) - len(secret), -1)
    while (offset := data.find(secret[:1], offset + 1)) >= 0:
        if secret.startswith(data[offset:]):
            return offset
    return len(data)


class Secrets(Masker):
    """The masker of a run: the secrets of its environment, arguments and cells, each under a unique name.

    Events are masked before any reporter gets them. A reporter cuts, quotes and escapes its text, after
    which a secret could no longer be found in it.
    """

    def __init__(
        self,
        arguments: Iterable[str] = (),
        cells: Iterable[Cell] = (),
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        super().__init__({})
        self._config_memo: Memo = {}  # Cells share most parts of their configs.
        self._add_new(find_secrets(environ).items())
        self._add_new(secrets_in_words(arguments))
        seen: set[int] = set()
        for cell in cells:
            unseen = {key: part for key, part in cell.config.items() if id(part) not in seen}
            seen.update(id(part) for part in unseen.values() if not isinstance(part, str))
            for values in (unseen, cell.adjusted, *cell.patches.values()):
                self._add_new(find_secrets(values).items())

    def mask_start(self, started: events.RunStarted) -> events.RunStarted:
        """Add the secrets of the run's rules and cluster address, and mask the event."""
        for suite in started.suites:
            for rule in suite.rules:
                self._add_new(find_secrets(rule.set).items())
        self._add_new(find_secrets({"cluster.address": started.settings.cluster.address}).items())
        return dataclasses.replace(self.mask(started), secrets=tuple(self._values))

    def mask_event(self, event: events.Event) -> events.Event:
        if isinstance(event, events.RunStarted):
            return self.mask_start(event)
        if isinstance(event, events.AttemptStarted | events.CellFinished):
            return event
        return self.mask(event, self._config_memo if isinstance(event, events.CellPlanned) else None)

    def _add_new(self, secrets: Iterable[tuple[str, str]]) -> None:
        """Add each unknown value, under a name that maps to an environment variable of its own."""
        for name, value in secrets:
            if value not in self._values.values():
                taken = set(map(env_var_name, self._values))
                candidates = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
                self.add(next(unique for unique in candidates if env_var_name(unique) not in taken), value)


def masked_label(axis: str, value: _T) -> _T | str:
    """Return an axis value for a cell id. A secret becomes a short digest, so that ids stay distinct."""
    named_as_secret = any("${" not in secret for secret in find_secrets({axis: value}).values())
    from_environment = any(secret in str(value) for secret in _environment_secrets())
    return placeholder(digest(value)[:6]) if named_as_secret or from_environment else value


@functools.cache
def _environment_secrets() -> tuple[str, ...]:
    # Plain words are left out. With POSTGRES_PASSWORD=postgres, ids and shards would differ between machines.
    return tuple(secret for secret in find_secrets(os.environ).values() if not is_plain_word(secret))
