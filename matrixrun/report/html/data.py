"""Builds the JSON that the page's scripts read: the cells, their axes, and when and where each ran."""

import bisect
from collections import defaultdict
from pathlib import Path
from typing import Any

from matrixrun.cell.driver import driver_traits
from matrixrun.core.attempt import Attempt
from matrixrun.core.config import CellConfig
from matrixrun.core.gates import format_metric
from matrixrun.core.masking import Secrets
from matrixrun.report import describe
from matrixrun.report.commands import rerun_parts
from matrixrun.report.describe import Detail, JudgedCells
from matrixrun.report.findings import failure_rate
from matrixrun.report.gates import describe_gate
from matrixrun.report.html.attachments import EvidenceReader
from matrixrun.report.html.metrics import chart_data
from matrixrun.report.html.statuses import STATUSES, get_status
from matrixrun.report.html.string_table import StringTable, format_value
from matrixrun.report.terminal.lines import display_name
from matrixrun.report.text import printable
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement

MAX_CELLS = 20_000
_MAX_ATTEMPTS, _MAX_ATTEMPTS_PER_CELL = 40_000, 200
_STRING_BUDGET = 4 * 2**20
# Reading the files of thousands of passed cells would slow the end of every run.
_MAX_PASSED_WITH_EVIDENCE = 100
_MAX_PAUSE_SECONDS = 10.0


def page_data(run: Run, judged: JudgedCells, folder: Path, secrets: Secrets) -> dict[str, Any]:
    """Return the data, with the worst MAX_CELLS cells, worst first. `number` is a cell's index in the run."""
    ranks = [get_status(judgement.verdict, judgement.red).rank for _, judgement in judged]
    kept = sorted(range(len(judged)), key=ranks.__getitem__)[:MAX_CELLS]
    builder = _DataBuilder(run, [judged[number][0] for number in sorted(kept)])
    cells_with_cause = sum(judgement.cause is not None for _, judgement in judged)
    evidence = EvidenceReader(folder, cells_with_cause, secrets)
    numbers = {key: number for number, key in enumerate(run.records)}
    cells = []
    for position, number in enumerate(kept):
        record, judgement = judged[number]
        embed_files = judgement.cause or position < cells_with_cause + _MAX_PASSED_WITH_EVIDENCE
        cell = builder.cell_data(record, judgement, evidence if embed_files else None)
        baseline = numbers.get(record.cell.baseline or record.cell.sibling or "")
        cells.append({"number": number, "baseline": baseline, **cell})
    axes = [{"key": format_value(key, 100), "values": list(values)} for key, values in builder.axes.items()]
    sizes = [len(values) for values in builder.axes.values()]
    return {
        "statuses": [status._asdict() for status in STATUSES.values()],
        "axes": axes,
        # The grid opens on the two largest axes, preferring those with 2 to 50 values.
        "gridAxes": sorted(range(len(axes)), key=lambda i: (sizes[i] < 2, sizes[i] > 50, -sizes[i]))[:2],
        "tracks": builder.track_names(),
        "config": builder.base_config,
        "cells": cells,
        "charts": chart_data(run, judged),
        "strings": builder.string_table.strings,
    }


class _DataBuilder:
    """Converts cells to JSON. Strings, axis values and timeline tracks are stored once and used by index."""

    def __init__(self, run: Run, records: list[CellRecord]) -> None:
        self._run = run
        self._clock = _RunClock(run)
        self._attempts_left = _MAX_ATTEMPTS
        self.string_table = StringTable(_STRING_BUDGET)
        self._first_config = records[0].cell.config if records else {}
        self.base_config = self.string_table.add_config(self._first_config)
        self.tracks: dict[tuple[str, str | None], int] = {}
        if any(attempt.gpus for record in records for attempt in record.attempts):
            # Give every GPU a track, so that an unused one shows as idle.
            for node in run.started.nodes:
                self._track_indexes(node.name, tuple(gpu.id for gpu in node.gpus))
        self.axes: dict[str, dict[str, int]] = defaultdict(dict)
        self._axis_indexes = {record.cell.key: self._index_axes(record) for record in records}

    def cell_data(
        self, record: CellRecord, judgement: Judgement, evidence: EvidenceReader | None
    ) -> dict[str, Any]:
        cell, slot, add_string = record.cell, record.slot, self.string_table.add
        config = cell.config_with(record.attempts[-1].workarounds if record.attempts else ())
        changed = {key: value for key, value in config.items() if value is not self._first_config.get(key)}
        sections = self.string_table.add_config(changed)
        limit = max(min(_MAX_ATTEMPTS_PER_CELL, self._attempts_left), 1)
        attempts = record.attempts[-limit:]
        self._attempts_left -= len(attempts)
        data: dict[str, Any] = {
            "name": printable(display_name(self._run, cell)),
            "status": get_status(judgement.verdict, judgement.red).rank,
            "reason": add_string(judgement.reason),
            "axes": [self._axis_indexes[cell.key].get(key, -1) for key in self.axes],
            "rerun": [add_string(part, 2**17) for part in rerun_parts(self._run, cell)],
            "config": {key: index for key, index in sections.items() if self.base_config.get(key) != index},
            "attempts": [self._attempt_data(record, attempt, evidence) for attempt in attempts],
        }
        if judgement.attempt and judgement.verdict != "flaky":
            data["decidingAttempt"] = judgement.attempt.number
        details = [("rounds", failure_rate(record)), ("history", record.trend)]
        details += [("gate", describe_gate(gate)) for gate in judgement.gates]
        details += [("note", note) for note in judgement.notes]
        details += [("rule", str(rule)) for rule in judgement.rules]
        if len(attempts) < len(record.attempts):
            details.append(("note", f"Only the last {len(attempts)} attempts are shown here."))
        data |= self._details_data(details)
        if judgement.gates:
            data["gated"] = [gate.metric for gate in judgement.gates]
        for gate in (gate for gate in judgement.gates if gate.examples):
            rows = [
                [wrong.row, *map(add_string, (wrong.prompt, wrong.expected, wrong.answer))]
                for wrong in gate.examples
            ]
            data["turnedWrong"] = {"rows": rows, "total": len(gate.turned_wrong)}
        if slot:
            data["slot"] = {
                "start": round(slot.start, 3),
                "seconds": round(slot.end - slot.start, 3),
                "tracks": self._track_indexes(slot.node, slot.gpus),
            }
        if evidence and driver_traits(CellConfig(config).driver).needs_model:
            data["answers"] = evidence.read_answers(record, self._run.records.get(cell.baseline or ""))
        return data

    def track_names(self) -> list[str]:
        multi_node = len({node for node, _ in self.tracks}) > 1
        return [
            format_value((f"{node} " if multi_node else "") + ("CPU" if gpu is None else f"GPU {gpu}"), 60)
            for node, gpu in self.tracks
        ]

    def _index_axes(self, record: CellRecord) -> dict[str, int]:
        suite = {"suite": record.cell.suite} if len(self._run.started.suites) > 1 else {}
        return {
            key: self.axes[key].setdefault(format_value(value, 80), len(self.axes[key]))
            for key, value in {**suite, **record.cell.axes}.items()
        }

    def _attempt_data(
        self, record: CellRecord, attempt: Attempt, evidence: EvidenceReader | None
    ) -> dict[str, Any]:
        paths = {"log": attempt.log, "stacks": attempt.stacks}
        data = {
            "number": attempt.number,
            "status": get_status(attempt.ending).rank,
            "start": round(self._clock.since_start(attempt.start), 3),
            "seconds": round(max(attempt.seconds, 0), 3),
            "location": self.string_table.add(describe.format_location(attempt.node, attempt.gpus)),
            "tracks": self._track_indexes(attempt.node, attempt.gpus) if attempt.node else [],
            **{name: printable(path) for name, path in paths.items() if path},
            **self._details_data(_attempt_details(record, attempt)),
            **(evidence.read_attempt(attempt) if evidence else {}),
        }
        if (before := record.retries.get(attempt.number - 1)) and before.again:
            data["retry"] = True
        return data

    def _details_data(self, details: list[Detail]) -> dict[str, Any]:
        pairs = [(label, self.string_table.add(text)) for label, text in details[:40] if text]
        return {"details": pairs} if pairs else {}

    def _track_indexes(self, node: str, gpus: tuple[str, ...]) -> list[int]:
        return [self.tracks.setdefault((node, gpu), len(self.tracks)) for gpu in gpus or (None,)]


def _attempt_details(record: CellRecord, attempt: Attempt) -> list[Detail]:
    details = []
    if cause := attempt.cause:
        details += [
            ("cause", str(cause)),
            ("at", cause.code or ""),
            ("kind", f"{cause.kind}, in phase {attempt.phase}"),
        ]
    if retry := record.retries.get(attempt.number):
        details.append(("retried" if retry.again else "not retried", retry.reason))
    details += describe.leak_details([attempt]) + [("note", note) for note in attempt.notes]
    details += describe.engine_details(attempt) + describe.pytest_details(attempt)
    metrics = (f"{name} {format_metric(name, value)}" for name, value in attempt.metrics.items())
    details.append(("metrics", ", ".join(metrics)))
    return [*details, ("versions", ", ".join(map(" ".join, (attempt.facts.versions or {}).items())))]


class _RunClock:
    """Converts times to seconds since the run's start, without a resumed run's pauses, which can be days."""

    def __init__(self, run: Run) -> None:
        busy_until = run.started.time
        self._segment_starts, self._segment_origins = [float("-inf")], [busy_until]
        if run.last_start != run.started.time:
            attempts = [attempt for record in run.records.values() for attempt in record.attempts]
            for start, end in sorted((attempt.start, attempt.end) for attempt in attempts):
                if start - busy_until > _MAX_PAUSE_SECONDS:
                    self._segment_starts.append(start)
                    self._segment_origins.append(self._segment_origins[-1] + start - busy_until)
                busy_until = max(busy_until, end)

    def since_start(self, time: float) -> float:
        return max(time - self._segment_origins[bisect.bisect_right(self._segment_starts, time) - 1], 0.0)
