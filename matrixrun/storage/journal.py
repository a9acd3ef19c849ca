"""The journal, events.jsonl: one line for each event of a run. All other reports can be rebuilt from it."""

import contextlib
import mmap
import os
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from matrixrun.core import events
from matrixrun.core.cell import Suite
from matrixrun.core.errors import ConfigError
from matrixrun.core.files import open_regular_file
from matrixrun.results.run import Run
from matrixrun.storage import codec
from matrixrun.storage.run_folder import JOURNAL, write_error

FORMAT = 1
# The file stores class names, so a renamed event needs an entry here under its old name.
_EVENT_TYPES = {event_type.__name__: event_type for event_type in typing.get_args(events.Event)}


class Journal:
    """An event listener that appends each event to the journal.

    Only the first failed write raises RunError, so that the run can still clean up. Unwritten events stay in
    memory and are written if disk space is freed, so the file never has a gap.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self._pending = bytearray()
        self._failed = False
        self._suites: dict[str, Suite] = {}
        self._last_planned: dict[str, Any] | None = None
        try:
            self._file = self._path.open("a+b", buffering=0)
            self._size = _repair_last_line(self._file.fileno())
        except OSError as error:
            raise write_error(self._path, error) from error

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._suites = {suite.name: suite for suite in event.suites}
        fields = (
            self._encode_planned(event)
            if isinstance(event, events.CellPlanned)
            else codec.field_values(event)
        )
        self._pending += codec.dumps({"format": FORMAT, "event": type(event).__name__, **fields}) + b"\n"
        self._flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _flush(self) -> None:
        """Write all pending lines, or truncate the file back to its last complete line."""
        written = 0
        try:
            while written < len(self._pending):
                written += os.write(self._file.fileno(), self._pending[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            if not self._failed:
                self._failed = True
                raise write_error(self._path, error) from error
        else:
            self._size += written
            self._pending.clear()

    def _encode_planned(self, event: events.CellPlanned) -> dict[str, Any]:
        """Encode a cell as a delta from the previous one, with its suite's rules given by name."""
        cell = codec.field_values(event.cell)
        suite_rules = self._suites[event.cell.suite].rules if event.cell.suite in self._suites else ()
        cell["rules"] = [rule.name if rule in suite_rules else rule for rule in event.cell.rules]
        planned = {
            **codec.field_values(event),
            "cell": cell,
            "slot": event.slot and codec.field_values(event.slot),
        }
        last, self._last_planned = self._last_planned, planned
        delta = codec.UNCHANGED if last is None else codec.make_delta(last, planned)
        return planned if delta is codec.UNCHANGED else {"changes": delta}


def read_run(folder: Path, listener: events.Listener | None = None) -> Run:
    """Rebuild a run from its journal, passing each event to `listener`. Ignores a half-written last line."""
    path = folder / JOURNAL
    try:
        with open_regular_file(path) as file:
            run = _replay(path, file, listener)
    except OSError as error:
        raise ConfigError(str(path), f"cannot be read: {error.strerror}") from error
    if run is None:
        raise ConfigError(str(path), "holds no run: matrixrun stopped before it wrote the first event")
    return run


def _replay(path: Path, lines: Iterable[bytes], listener: events.Listener | None) -> Run | None:
    replayer, unparsed_at = _Replayer(listener), None
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        if unparsed_at:
            raise _damaged_line(unparsed_at, "it is not a JSON object")
        where = f"{path}:{number}"
        if (data := _parse_line(line)) is None:
            unparsed_at = where
            continue
        if isinstance(version := data.get("format"), int) and version > FORMAT:
            problem = f"has format {version}, and this matrixrun reads up to format {FORMAT}"
            raise ConfigError(where, problem, "upgrade matrixrun")
        try:
            replayer.feed(data)
        except KeyError as error:
            raise _damaged_line(where, f"no earlier line defines {error}") from error
        except (TypeError, IndexError) as error:
            raise _damaged_line(where, str(error)) from error
    return replayer.run


class _Replayer:
    """Builds a `Run` from parsed journal lines. Skips unknown events, which a newer matrixrun may write."""

    def __init__(self, listener: events.Listener | None) -> None:
        self._listener = listener
        self.run: Run | None = None
        self._rules: dict[tuple[str, str], Any] = {}
        self._last_planned: Any = None

    def feed(self, data: dict[str, Any]) -> None:
        if not isinstance(data.get("event"), str):
            raise TypeError("it names no event")
        if (event_type := _EVENT_TYPES.get(data["event"])) is None:
            return
        event = codec.convert(
            event_type, self._decode_planned(data) if event_type is events.CellPlanned else data
        )
        if self.run:
            self.run.on_event(event)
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

    def _decode_planned(self, data: dict[str, Any]) -> dict[str, Any]:
        if "changes" in data:
            if self._last_planned is None:
                raise TypeError("it holds changes to a cell, but no cell comes before it")
            data = codec.apply_delta(self._last_planned, data["changes"])
        self._last_planned = data
        cell = {"rules": [], **data["cell"]}
        cell["rules"] = [
            self._rules[cell["suite"], rule] if isinstance(rule, str) else rule for rule in cell["rules"]
        ]
        return {**data, "cell": cell}


def _parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        data = codec.loads(line)
    except (ValueError, TypeError, RecursionError):
        return None
    return data if isinstance(data, dict) else None


def _damaged_line(where: str, why: str) -> ConfigError:
    return ConfigError(
        where, f"this line is damaged: {why}", "delete it and all later lines to read the rest"
    )


def _repair_last_line(descriptor: int) -> int:
    """Drop a half-written last line, as `read_run` does, or add a missing newline. Return the new size."""
    if os.fstat(descriptor).st_size == 0:
        return 0
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as text:
        end = len(text)
        while end and text[end - 1 : end].isspace():
            end -= 1
        start = text.rfind(b"\n", 0, end) + 1
        is_complete, has_newline = _parse_line(text[start:end]) is not None, text[-1:] == b"\n"
    if not is_complete:
        os.ftruncate(descriptor, start)
    elif not has_newline:
        os.write(descriptor, b"\n")
    return os.fstat(descriptor).st_size
