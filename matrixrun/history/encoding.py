"""A history as JSON. Runs, causes and sets of versions repeat, so each is listed once and then numbered."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from matrixrun.cause.cause import Cause
from matrixrun.history.records import History, Outcome

FORMAT = 1
OPENING = re.compile(rb'\{"format":\d+,"runs":')
_LIMITS = {
    "time": 2**35,
    "seconds": 2**35,
    "peak_memory": 2**60,
    "peak_gpu_memory": 2**60,
    "gpu_budget": 2**60,
}


class NewerFormat(Exception):
    """A later matrixrun wrote it."""


def encode(history: History) -> bytes:
    runs: dict[tuple[float, str], int] = {}
    causes: dict[Cause, int] = {}
    versions: dict[tuple[tuple[str, str], ...], int] = {}

    def outcome(each: Outcome) -> dict[str, Any]:
        fields = {
            "run": runs.setdefault((each.time, each.run), len(runs)),
            "verdict": each.verdict,
            "red": each.red or None,
            "unsteady": each.unsteady or None,
            "seconds": each.seconds,
            "peak_memory": each.peak_memory,
            "peak_gpu_memory": each.peak_gpu_memory,
            "cause": each.cause and causes.setdefault(each.cause, len(causes)),
            "versions": versions.setdefault(tuple(each.versions.items()), len(versions)),
        }
        return {name: value for name, value in fields.items() if value is not None}

    cells = {
        key: {
            "suite": cell.suite,
            "id": cell.id,
            "axes": cell.axes,
            "gpu_budget": cell.gpu_budget,
            "outcomes": [outcome(each) for each in cell.outcomes],
        }
        for key, cell in history.cells.items()
    }
    data = {
        "format": FORMAT,
        "runs": [{"time": time, "name": name} for time, name in runs],
        "causes": [{"type": c.type, "message": c.message, "code": c.code, "kind": c.kind} for c in causes],
        "versions": [dict(each) for each in versions],
        "cells": cells,
        "rules": {key: dataclasses.asdict(rule) for key, rule in history.rules.items()},
    }
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


def decode(content: bytes) -> History:
    """Parse a history file. Raises NewerFormat, or ValueError if the content is damaged."""
    if not content.strip():
        return History()
    import msgspec

    try:
        data = json.loads(content)
        if msgspec.convert(data["format"], int) > FORMAT:
            raise NewerFormat(data["format"])
        causes = msgspec.convert(data["causes"], list[Cause])
        cells = {key: cell for key, cell in data["cells"].items() if cell["outcomes"]}
        for cell in cells.values():
            _check_ranges(cell)
            for outcome in cell["outcomes"]:
                run = data["runs"][outcome["run"]]
                outcome.update(
                    time=run["time"], run=run["name"], versions=data["versions"][outcome["versions"]]
                )
                if "cause" in outcome:
                    outcome["cause"] = causes[outcome["cause"]]
                _check_ranges(outcome)
        for rule in data["rules"].values():
            _check_ranges(rule)
        return msgspec.convert({"cells": cells, "rules": data["rules"]}, History)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    except (TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError("it does not have the structure of a history") from error


def _check_ranges(fields: Mapping[str, Any]) -> None:
    """Reject negative, huge and NaN values, which would break planning and date formatting."""
    for name, limit in _LIMITS.items():
        if (value := fields.get(name)) is not None and not 0 <= value < limit:
            raise ValueError(f"{name} is out of range: {value!r:.40}")
