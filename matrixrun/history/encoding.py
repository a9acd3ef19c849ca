"""A history as JSON. Runs, causes and sets of versions repeat, so each is listed once and then numbered."""

import dataclasses
import json
import re
import typing
from collections.abc import Mapping
from typing import Any

from matrixrun.cause.cause import Cause
from matrixrun.history.records import CellHistory, History, Outcome, RuleOutcome
from matrixrun.judge.verdict import Verdict

FORMAT = 1
OPENING = re.compile(rb'\{"format":\d+,"runs":')
_VERDICTS = frozenset(typing.get_args(Verdict))
_LATEST = 2**35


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
    """Raises NewerFormat, or ValueError for any damage."""
    if not content.strip():
        return History()
    try:
        data = json.loads(content)
        if _typed(data["format"], int) > FORMAT:
            raise NewerFormat(data["format"])
        return _history(data)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    except (TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError("it is not laid out as a history is") from error


def _history(data: Mapping[str, Any]) -> History:
    runs = [(_amount(each["time"], _LATEST), _typed(each["name"], str)) for each in data["runs"]]
    causes = [
        Cause(
            **{name: _typed(each[name], str) for name in ("type", "message", "kind")},
            code=_typed(each["code"], str | None),
        )
        for each in data["causes"]
    ]
    versions = [{name: _typed(text, str) for name, text in each.items()} for each in data["versions"]]

    def outcome(each: Mapping[str, Any]) -> Outcome:
        if each["verdict"] not in _VERDICTS:
            raise ValueError(f"{each['verdict']!r:.40} is no verdict")
        time, name = runs[each["run"]]
        return Outcome(
            time=time,
            run=name,
            verdict=each["verdict"],
            red=each.get("red") is True,
            unsteady=each.get("unsteady") is True,
            seconds=_amount(each["seconds"], _LATEST) if "seconds" in each else None,
            peak_memory=_bytes(each.get("peak_memory")),
            peak_gpu_memory=_bytes(each.get("peak_gpu_memory")),
            cause=causes[each["cause"]] if "cause" in each else None,
            versions=versions[each["versions"]],
        )

    cells = {
        key: CellHistory(
            suite=_typed(each["suite"], str),
            id=_typed(each["id"], str),
            axes=_typed(each["axes"], dict),
            gpu_budget=_bytes(each["gpu_budget"]),
            outcomes=tuple(map(outcome, each["outcomes"])),
        )
        for key, each in data["cells"].items()
        if each["outcomes"]
    }
    rules = {
        key: RuleOutcome(
            time=_amount(each["time"], _LATEST),
            run=_typed(each["run"], str),
            verdicts={verdict: _typed(count, int) for verdict, count in each["verdicts"].items()},
        )
        for key, each in data["rules"].items()
    }
    return History(cells=cells, rules=rules)


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{value!r:.40} is of the wrong type")
    return value


def _amount(value: Any, most: float) -> float:
    if not 0 <= value < most:
        raise ValueError(f"{value!r:.40} is out of range")
    return float(value)


def _bytes(value: Any) -> int | None:
    return None if value is None else int(_amount(value, 2**60))
