"""Scores a cell's answers by `workload.score`. This runs in the cell, so that it delays no other cell."""

import hashlib
import json
import numbers
import os
import re
import statistics
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matrixrun.cell import channel, outputs, score_file
from matrixrun.cell.driver import Failed, Metrics
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.outputs import Answer
from matrixrun.cell.score_file import ScoredRow
from matrixrun.cell.workload import scorers
from matrixrun.cell.workload.check_function import import_function
from matrixrun.cell.workload.inputs import Batch, Row
from matrixrun.cell.workload.rows import load_batches
from matrixrun.cell.workload.scorers import SCORERS, Scorer
from matrixrun.core.cause import Cause
from matrixrun.core.config import WorkloadConfig

_KEY = "workload.score"
_MAX_QUOTED = 300
# These parameters change how an answer is delivered, and not what it says.
_DELIVERY_PARAMETERS = ("stream", "stream_options", "logprobs", "prompt_logprobs")


@dataclass
class _DistinctRow:
    """A row with the numbers of its copies. Copies are not independent, so they have one result."""

    row: Row
    sampling: str
    answers_per_copy: int
    copies: list[int] = field(default_factory=list)


def validate(workload: WorkloadConfig, batches: Sequence[Batch]) -> None:
    """Raise WorkloadError if there is no such scorer, or it cannot judge some row."""
    name = workload.score
    if name is None or re.fullmatch(r"[\w.]+:[\w.]+", name):
        return
    if name not in SCORERS:
        raise WorkloadError(_KEY, f"there is no scorer named {name!r}", name, (*SCORERS, "module:function"))
    if workload.task == "embed":
        raise WorkloadError(_KEY, f"{name} needs text, and the task embed gives none")
    if name == "tool_call" and workload.task != "chat":
        raise WorkloadError(_KEY, "tool_call needs workload.task=chat")
    for row in (row for batch in batches for row in batch.rows if row.is_scored):
        if problem := _unscorable(name, row):
            raise WorkloadError(_KEY, f"row {row.number} ({row.question()[:_MAX_QUOTED]!r}) {problem}")


def _unscorable(name: str, row: Row) -> str | None:
    if name == "tool_call":
        return "has no `expected` call; for no call, write []" if row.expected_calls is None else None
    if row.expected_calls:
        return "expects a tool call, which needs the scorer tool_call"
    if not row.expected:
        return "has no `expected`; name its column in workload.columns.expected"
    for text in row.expected:
        if name == "number" and scorers.expected_number(text) is None:
            return f"expects {text[:_MAX_QUOTED]!r}, which is not a number"
        if name == "choice" and scorers.expected_letter(text) is None:
            return f"expects {text[:_MAX_QUOTED]!r}, which is not a letter from A to J; try the scorer exact"
    return None


def prepare(workload: WorkloadConfig) -> Callable[[], Metrics]:
    """Import the scorer, and return a function to call once the answers are stored."""
    name = str(workload.score)
    scorer = SCORERS.get(name) or import_function(name)
    return lambda: score_answers(name, scorer, load_batches(workload), Path(os.environ["MATRIXRUN_OUT"]))


def score_answers(name: str, scorer: Scorer, batches: Sequence[Batch], out: Path) -> Metrics:
    """Store each distinct row's result in `out`, and return the metrics."""
    answers_by_row: dict[int, list[Answer]] = {}
    for answer in outputs.read(out):
        answers_by_row.setdefault(answer.row, []).append(answer)
    distinct_rows, heartbeat = _distinct_rows(batches), channel.Heartbeat()
    scored, unanswered = [], []
    for distinct in distinct_rows:
        row = distinct.row
        answers = [
            answer for copy in distinct.copies for answer in _all_answers(distinct, copy, answers_by_row)
        ]
        results = [_score(name, scorer, row, answer) for answer in answers]
        values = [result or 0.0 for result in results]
        share = statistics.fmean(values)
        shown = answers[values.index(max(values) if score_file.is_right(share) else min(values))]
        texts = {"prompt": row.question(), "expected": row.describe_expected(), "answer": shown.describe()}
        scored.append(ScoredRow(row=row.number, share=share, **texts))
        unanswered.append(results.count(None) / len(results))
        heartbeat.beat()
    rows = _digest(_identity(distinct.row) for distinct in distinct_rows)
    sampling = _digest(distinct.sampling for distinct in distinct_rows)
    accuracy = score_file.write(out, scored, rows=rows, scorer=name, sampling=sampling)
    return {"accuracy": accuracy, "no_answer_rate": statistics.fmean(unanswered)}


def _distinct_rows(batches: Sequence[Batch]) -> list[_DistinctRow]:
    found: dict[tuple[str, str], _DistinctRow] = {}
    for batch in batches:
        shared = _sampling_text(batch.sampling)
        for row in (row for row in batch.rows if row.is_scored):
            sampling = _sampling_text(batch.sampling_for(row)) if row.sampling else shared
            if (key := (_identity(row), sampling)) not in found:
                found[key] = _DistinctRow(row, sampling, batch.answer_count(row))
            found[key].copies.append(row.number)
    return list(found.values())


def _identity(row: Row) -> str:
    """Return the text by which a row is hashed. Stored baselines depend on every detail of it."""
    values = [row.prompt, row.messages, row.images, row.tokens, row.adapter, row.expected, row.expected_calls]
    return _to_json(values)


def _sampling_text(sampling: Any) -> str:
    kept = {name: value for name, value in sampling.items() if name not in _DELIVERY_PARAMETERS}
    # A temperature of 0 is the same as the default, which is written 0.0.
    return _to_json({name: float(value) if type(value) is int else value for name, value in kept.items()})


_to_json = json.JSONEncoder(sort_keys=True).encode


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode() + b"\n")
    return digest.hexdigest()[:20]


def _all_answers(distinct: _DistinctRow, copy: int, answers_by_row: dict[int, list[Answer]]) -> list[Answer]:
    """Return a copy's answers. A missing one says nothing about accuracy, so it is not scored as wrong."""
    answers = answers_by_row.get(copy, [])
    if len(answers) != distinct.answers_per_copy:
        raise _failure(f"row {copy} has {len(answers)} answers, and needs {distinct.answers_per_copy}")
    return answers


def _score(name: str, scorer: Scorer, row: Row, answer: Answer) -> float | None:
    try:
        result = scorer(row, answer)
        if result is None and name in SCORERS:
            return None
        # NumPy's booleans equal True or False, and are not numbers.
        if (isinstance(result, numbers.Real) and 0 <= float(result) <= 1) or result in (True, False):
            return float(result)
        problem = f"returned {result!r}, and not true, false or a number from 0 to 1"
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        problem = f"raised {traceback.format_exception_only(error)[-1].strip()}"
    raise _failure(f"row {answer.row} ({row.question()[:_MAX_QUOTED]!r}): {name} {problem}")


def _failure(problem: str) -> Failed:
    message = f"cannot score the answers: {problem}"
    return Failed(message, vars(Cause(type="ScoringFailed", message=message, kind="assertion")))
