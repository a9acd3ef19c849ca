"""Reads a stored baseline, from a run's folder or from the file that `accept` writes."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matrixrun.core.baseline import Measurement
from matrixrun.core.errors import ConfigError
from matrixrun.core.files import open_regular_file
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import without_superseded
from matrixrun.storage import codec
from matrixrun.storage.journal import read_run
from matrixrun.storage.run_folder import JOURNAL, write_error, write_file

FORMAT = 1
FOLDER = "baselines"
_HINT = "name a run's folder, or a file that `matrixrun accept` wrote"

SuiteBaseline = Mapping[str, tuple[Measurement, ...]]  # By cell id.


@dataclasses.dataclass(frozen=True)
class _File:
    suite: str
    cells: dict[str, tuple[Measurement, ...]]


def default_path(suite: str) -> Path:
    return Path(FOLDER, f"{suite}.json")


def read_baseline(path: Path) -> dict[str, SuiteBaseline]:
    """Return the measurements by suite. Raise ConfigError if the path holds no baseline."""
    try:
        if not path.is_dir():
            with open_regular_file(path) as file:
                return _decode(file.read(), str(path))
        if not (path / JOURNAL).exists():
            raise ConfigError(str(path), f"this is not a run's folder: it has no {JOURNAL}", _HINT)
    except OSError as error:
        raise ConfigError(str(path), f"cannot be read: {error.strerror}") from error
    return measurements_of_run(read_run(path))


def measurements_of_run(run: Run) -> dict[str, SuiteBaseline]:
    """Return what each cell measured, by suite. A broken gate does not make a measurement less true."""
    suites: dict[str, dict[str, tuple[Measurement, ...]]] = {}
    for record in run.records.values():
        if measurements := _measurements(record):
            suites.setdefault(record.cell.suite, {})[record.cell.id] = measurements
    return dict(suites)


def write_baseline(path: Path, suite: str, cells: SuiteBaseline) -> None:
    """Write one value to a line, sorted, so that a diff shows what changed."""
    encoded = {id: [_encode(measurement) for measurement in cell] for id, cell in cells.items()}
    text = json.dumps({"format": FORMAT, "suite": suite, "cells": encoded}, indent=2, sort_keys=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from error
    write_file(path, [text.encode(), b"\n"])


def _measurements(record: CellRecord) -> tuple[Measurement, ...]:
    return tuple(
        Measurement(
            metrics={name: value for name, value in attempt.metrics.items() if math.isfinite(value)},
            scores=attempt.scores,
            hardware=attempt.hardware,
            workload=attempt.workload,
        )
        for attempt in without_superseded(record.attempts)
        if attempt.ending == "passed"
    )


def _encode(measurement: Measurement) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(measurement).items() if value is not None}


def _decode(content: bytes, where: str) -> dict[str, SuiteBaseline]:
    try:
        data = json.loads(content)
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise ValueError("it has no format number")
        if data["format"] > FORMAT:
            problem = f"has format {data['format']}, and this matrixrun reads up to format {FORMAT}"
            raise ConfigError(where, problem, "upgrade matrixrun")
        stored: _File = codec.convert(_File, data)
        for measurement in (measurement for cell in stored.cells.values() for measurement in cell):
            if measurement.scores and not measurement.scores.results():
                raise ValueError("a cell has scores of no rows")
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(where, f"this is not a baseline: {error}", _HINT) from error
    return {stored.suite: stored.cells}
