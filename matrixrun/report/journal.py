"""events.jsonl: every event of a run as one line, from which all other reports can be rebuilt."""

import contextlib
import dataclasses
import mmap
import os
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import Suite
from matrixrun.core.errors import ConfigError, RunError
from matrixrun.judge.run import Run
from matrixrun.report import codec
from matrixrun.report.folder import JOURNAL, cannot_write

FORMAT = 1
# A class's name is its name in the file, so renaming one needs an entry here for the old name.
_KINDS = {kind.__name__: kind for kind in typing.get_args(events.Event)}


class Journal:
    """A listener that appends each event.

    The first write that fails raises RunError. Later events raise nothing, so that the run can clean up;
    they wait behind the failed one, and all are written if room comes back. The file never has a gap.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self._waiting = bytearray()
        self._failed = False
        self._suites: dict[str, Suite] = {}
        self._last_planned: dict[str, Any] | None = None
        try:
            self._file = self._path.open("a+b", buffering=0)
            self._size = _repair(self._file.fileno())
        except OSError as error:
            raise cannot_write(self._path, error) from error

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._suites = {suite.name: suite for suite in event.suites}
        fields = self._planned(event) if isinstance(event, events.CellPlanned) else codec.fields_of(event)
        self._waiting += codec.dumps({"format": FORMAT, "event": type(event).__name__, **fields}) + b"\n"
        try:
            self._flush()
        except RunError:
            if not self._failed:
                self._failed = True
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        written = 0
        try:
            while written < len(self._waiting):
                written += os.write(self._file.fileno(), self._waiting[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise cannot_write(self._path, error) from error
        self._size += written
        self._waiting.clear()

    def _planned(self, event: events.CellPlanned) -> dict[str, Any]:
        cell = codec.fields_of(event.cell)
        known = self._suites[event.cell.suite].rules if event.cell.suite in self._suites else ()
        cell["rules"] = [rule.name if rule in known else rule for rule in event.cell.rules]
        planned = {**codec.fields_of(event), "cell": cell, "slot": event.slot and codec.fields_of(event.slot)}
        last, self._last_planned = self._last_planned, planned
        found = codec.UNCHANGED if last is None else codec.changes(last, planned)
        return planned if found is codec.UNCHANGED else {"changes": found}


def read_run(folder: Path, listener: events.Listener | None = None) -> Run:
    """The run as far as its events go. A last line that was torn in the writing is left out."""
    path = folder / JOURNAL
    try:
        with path.open("rb") as file:
            run = _replay(path, file, _Reader(listener))
    except OSError as error:
        raise ConfigError(str(path), f"cannot be read: {error.strerror}") from error
    if run is None:
        raise ConfigError(str(path), "holds no run: it ended before its first event was written")
    return run


def _replay(path: Path, lines: Iterable[bytes], reader: "_Reader") -> Run | None:
    torn = None
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        if torn:
            raise _damaged(torn, "it is not a JSON object")
        where = f"{path}:{number}"
        if (data := _parse(line)) is None:
            torn = where
            continue
        if isinstance(found := data.get("format"), int) and found > FORMAT:
            problem = f"has format {found}, and this matrixrun reads up to format {FORMAT}"
            raise ConfigError(where, problem, "upgrade matrixrun")
        try:
            reader.take(data)
        except KeyError as error:
            raise _damaged(where, f"no earlier line defines {error}") from error
        except (TypeError, IndexError) as error:
            raise _damaged(where, str(error)) from error
    return reader.run


class _Reader:
    def __init__(self, listener: events.Listener | None) -> None:
        self._listener = listener
        self.run: Run | None = None
        self._rules: dict[tuple[str, str], Any] = {}
        self._last_planned: Any = None

    def take(self, data: dict[str, Any]) -> None:
        if not isinstance(data.get("event"), str):
            raise TypeError("it names no event")
        if (kind := _KINDS.get(data["event"])) is None:
            return
        if kind is events.AttemptEnded:
            data = {**data, "attempt": _read_attempt(data.get("attempt"))}
        event = codec.build(kind, self._planned(data) if kind is events.CellPlanned else data)
        if self.run:
            self.run.hear(event)
            if isinstance(event, events.CellFinished):
                record = self.run.records[event.cell]
                if not (record.skip or any(attempt.counts for attempt in record.attempts)):
                    raise TypeError("it finishes a cell that has had no attempt")
        elif isinstance(event, events.RunStarted):
            self.run = Run(event)
            self._rules = {(suite.name, rule.name): rule for suite in event.suites for rule in suite.rules}
        else:
            raise TypeError("the first event is not RunStarted")
        if self._listener:
            self._listener(event)

    def _planned(self, data: dict[str, Any]) -> dict[str, Any]:
        if "changes" in data:
            if self._last_planned is None:
                raise TypeError("it gives changes, but follows no cell")
            data = codec.apply(self._last_planned, data["changes"])
        self._last_planned = data
        cell = {"rules": [], **data["cell"]}
        cell["rules"] = [self._rules[cell["suite"], r] if isinstance(r, str) else r for r in cell["rules"]]
        return {**data, "cell": cell}


def _read_attempt(fields: Any) -> Attempt:
    """Build an attempt whose metrics keep their types, where msgspec would turn each into a float."""
    attempt: Attempt = codec.build(Attempt, {**fields, "metrics": {}})
    metrics = codec.build(dict[str, int | float | bool], fields.get("metrics", {}))
    return dataclasses.replace(attempt, metrics=metrics)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        data = codec.loads(line)
    except (ValueError, TypeError, RecursionError):
        return None
    return data if isinstance(data, dict) else None


def _damaged(where: str, why: str) -> ConfigError:
    return ConfigError(
        where, f"this line is damaged: {why}", "the lines before it, by themselves, can be read"
    )


def _repair(descriptor: int) -> int:
    """Make the file end with a whole line, keeping just what `read_run` keeps. Returns its size."""
    if os.fstat(descriptor).st_size == 0:
        return 0
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as text:
        end = len(text)
        while end and text[end - 1 : end].isspace():
            end -= 1
        start = text.rfind(b"\n", 0, end) + 1
        whole, ended = _parse(text[start:end]) is not None, text[-1:] == b"\n"
    if not whole:
        os.ftruncate(descriptor, start)
    elif not ended:
        os.write(descriptor, b"\n")
    return os.fstat(descriptor).st_size
