"""Renders results.json, which holds a run's verdicts and attempts for programs to read."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from matrixrun.core.attempt import Attempt
from matrixrun.report.changes import bisect_commands
from matrixrun.report.commands import rerun_command
from matrixrun.report.describe import JudgedCells, count_verdicts
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement

FORMAT = 1


def render_results(run: Run, judged: JudgedCells) -> Iterator[bytes]:
    """Yield the file with one cell per line, so that grep works on it and it is never all in memory."""
    yield _dumps(_run_json(run, judged)).removesuffix(b"}") + b', "cells": ['
    for index, (record, judgement) in enumerate(judged):
        yield (b",\n" if index else b"\n") + _dumps(_cell_json(run, record, judgement))
    yield b"\n]}\n"


def _run_json(run: Run, judged: JudgedCells) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": run.started.version,
        "arguments": run.started.arguments,
        "device": run.started.settings.device,
        "start": run.started.time,
        "end": run.ended.time if run.ended else None,
        "exit_code": int(run.exit_code) if run.ended else None,
        "cut_short": run.cut_short,
        "counts": count_verdicts(run, judged),
        "notices": [{"time": n.time, "text": n.text, "warning": n.warning} for n in run.notices],
        "environments": run.environments,
    }


def _cell_json(run: Run, record: CellRecord, judgement: Judgement) -> dict[str, Any]:
    cell = record.cell
    return {
        "suite": cell.suite,
        "id": cell.id,
        "axes": cell.axes,
        "verdict": judgement.verdict,
        "red": judgement.red,
        "reason": judgement.reason,
        "cause": judgement.cause,
        "rules": [rule.name for rule in judgement.rules],
        "links": {rule.name: rule.link for rule in judgement.rules},
        "notes": judgement.notes,
        "gates": judgement.gates,
        "trend": record.trend or None,
        "changes": record.changes.text if record.changes else None,
        "bisect": bisect_commands(run, record),
        "rerun": rerun_command(run, cell),
        "folder": cell.folder if record.attempts else None,
        "attempts": [_attempt_json(record, attempt) for attempt in record.attempts],
    }


def _attempt_json(record: CellRecord, attempt: Attempt) -> dict[str, Any]:
    retry = record.retries.get(attempt.number)
    return {
        "number": attempt.number,
        "round": attempt.round,
        "start": attempt.start,
        "end": attempt.end,
        "ending": attempt.ending,
        "phase": attempt.phase,
        "warm": attempt.warm,
        "seeded": attempt.seeded,
        "slowdowns": attempt.slowdowns,
        "shared_engine": attempt.shared_engine,
        "node": attempt.node,
        "gpus": attempt.gpus,
        "log": attempt.log,
        "out": attempt.out,
        "stacks": attempt.stacks,
        "parts": attempt.all_parts,
        "cause": attempt.cause,
        "leaks": attempt.leaks,
        "notes": attempt.notes,
        "retry": {"again": retry.again, "reason": retry.reason} if retry else None,
        "versions": attempt.facts.versions,
        "environment": record.environments.get(attempt.number),
        "workarounds": attempt.workarounds,
        "metrics": attempt.metrics,
        "hardware": attempt.hardware,
        "tests": attempt.tests,
    }


def _as_dict(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else dataclasses.asdict(value)


_encode = json.JSONEncoder(allow_nan=False, default=_as_dict).encode


def _dumps(value: Any) -> bytes:
    try:
        return _encode(value).encode()
    except ValueError:
        return _encode(_replace_non_finite(value)).encode()


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity with strings. JSON has neither, and most parsers reject Python's spelling."""
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
