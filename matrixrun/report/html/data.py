"""Builds the JSON that the page's scripts read: the cells, their axes, and when and where each ran."""

from pathlib import Path
from typing import Any

from matrixrun.cell.driver import driver_traits
from matrixrun.core import shell
from matrixrun.core.attempt import Attempt, EndedPart
from matrixrun.core.cell import digest
from matrixrun.core.config import CellConfig
from matrixrun.core.gates import format_metric
from matrixrun.core.masking import Secrets
from matrixrun.report import describe
from matrixrun.report.commands import rerun_parts
from matrixrun.report.describe import Detail, JudgedCells
from matrixrun.report.findings import failure_rate
from matrixrun.report.gates import describe_gate
from matrixrun.report.html.attachments import EvidenceReader
from matrixrun.report.html.axes import Axes
from matrixrun.report.html.metrics import chart_data
from matrixrun.report.html.statuses import STATUSES, get_status
from matrixrun.report.html.string_table import StringTable
from matrixrun.report.html.tracks import RunClock, Tracks
from matrixrun.report.text import printable
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement

MAX_CELLS = 20_000
_MAX_ATTEMPTS, _MAX_ATTEMPTS_PER_CELL = 40_000, 200
_STRING_BUDGET = 4 * 2**20
# Reading the files of thousands of passed cells would slow the end of every run.
_MAX_PASSED_WITH_EVIDENCE = 100
_MAX_START_UP_NOTICES = 5


def page_data(run: Run, judged: JudgedCells, folder: Path, secrets: Secrets) -> dict[str, Any]:
    """Return the data, with the worst MAX_CELLS cells, worst first. `number` is a cell's index in the run."""
    ranks = [
        (
            get_status(judgement.verdict, judgement.red).rank,
            not any(attempt.leaks for attempt in record.attempts),
        )
        for record, judgement in judged
    ]
    kept = sorted(range(len(judged)), key=ranks.__getitem__)[:MAX_CELLS]
    builder = _DataBuilder(run, [judged[number][0] for number in sorted(kept)])
    cells_with_cause = sum(judgement.cause is not None for _, judgement in judged)
    evidence = EvidenceReader(folder, cells_with_cause, secrets)
    cells = []
    for position, number in enumerate(kept):
        record, judgement = judged[number]
        embed_files = judgement.cause or position < cells_with_cause + _MAX_PASSED_WITH_EVIDENCE
        cells.append(builder.cell_data(record, judgement, evidence if embed_files else None))
    axes = builder.axes.data()
    return {
        "id": digest([run.started.time, axes]),
        "statuses": [status._asdict() for status in STATUSES.values()],
        "axes": axes,
        "gridAxes": builder.axes.first_shown(),
        "tracks": builder.tracks.data(),
        "startUpNotices": builder.start_up_notices(),
        "config": builder.base_config,
        "cells": cells,
        "charts": chart_data(run, judged),
        "strings": builder.string_table.strings,
    }


class _DataBuilder:
    """Converts cells to JSON. Strings, axis values and timeline tracks are stored once and used by index."""

    def __init__(self, run: Run, records: list[CellRecord]) -> None:
        self._run = run
        self._clock = RunClock(run)
        self._numbers = {key: number for number, key in enumerate(run.records)}
        self._attempts_left = _MAX_ATTEMPTS
        self.string_table = StringTable(_STRING_BUDGET)
        self._first_config = records[0].cell.config if records else {}
        self.base_config = self.string_table.add_config(self._first_config)
        self.tracks, self.axes = Tracks(run, records), Axes(run, records)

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
            "number": self._numbers[cell.key],
            "baseline": self._numbers.get(cell.baseline or cell.sibling or ""),
            "name": printable(describe.display_name(self._run, cell)),
            "status": get_status(judgement.verdict, judgement.red).rank,
            "reason": add_string(judgement.reason),
            "axes": self.axes.place(record),
            "rerun": [add_string(part, 2**17) for part in rerun_parts(self._run, cell)],
            "config": {key: index for key, index in sections.items() if self.base_config.get(key) != index},
            "attempts": [self._attempt_data(record, attempt, evidence) for attempt in attempts],
        }
        if judgement.attempt and judgement.verdict != "flaky":
            data["decidingAttempt"] = judgement.attempt.number
        if leaks := describe.leak_summary(record.attempts):
            data["leaks"] = add_string(leaks)
        # The reason of an xfail is its rule. If it failed a comparison, no attempt has its cause either.
        details = (
            [("cause", str(judgement.cause))] if judgement.verdict == "xfailed" and judgement.cause else []
        )
        details += [("rounds", failure_rate(record)), ("history", record.trend)]
        if record.changes:
            details.append(("changed", record.changes.text))
            data["bisect"] = [add_string(shell.join(options), 2**17) for options in record.changes.searches]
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
                "tracks": self.tracks.indexes(slot.all_parts),
            }
        if evidence and driver_traits(CellConfig(config).driver).needs_model:
            data["answers"] = evidence.read_answers(
                record, judgement, self._run.records.get(cell.baseline or "")
            )
        return data

    def start_up_notices(self) -> list[tuple[float, int]]:
        """Return the time and the text of what the run reported before its first attempt."""
        starts = (attempt.start for record in self._run.records.values() for attempt in record.attempts)
        first_start = min(starts, default=0.0)
        notices = [notice for notice in self._run.notices if notice.time <= first_start]
        return [
            (round(self._clock.since_start(notice.time), 3), self.string_table.add(notice.text, 400))
            for notice in notices[:_MAX_START_UP_NOTICES]
        ]

    def _attempt_data(
        self, record: CellRecord, attempt: Attempt, evidence: EvidenceReader | None
    ) -> dict[str, Any]:
        metrics = (
            f"{printable(name)}\t{format_metric(name, value)}" for name, value in attempt.metrics.items()
        )
        versions = ", ".join(map(" ".join, (attempt.facts.versions or {}).items()))
        retry = record.retries.get(attempt.number - 1)
        optional = {
            "metrics": self.string_table.add("\n".join(metrics)),
            "versions": self.string_table.add(versions),
            "retry": retry and retry.again,
            "leaked": bool(attempt.leaks),
        }
        data = {
            "number": attempt.number,
            "status": get_status(attempt.ending).rank,
            "start": round(self._clock.since_start(attempt.start), 3),
            "seconds": round(max(attempt.seconds, 0), 3),
            **self._details_data(_attempt_details(record, attempt)),
            **{name: value for name, value in optional.items() if value},
        }
        if attempt.follows_other_cells and attempt.shared_engine:
            data["engineOf"] = self._numbers.get(attempt.shared_engine.cell)
        if attempt.parts:
            # The part with the cause is read first, since the budget may not cover all parts.
            by_need = sorted(attempt.parts, key=lambda part: not _had_cause(attempt, part))
            parts = {id(part): self._part_data(attempt, part, evidence) for part in by_need}
            return data | {"parts": [parts[id(part)] for part in attempt.parts]}
        return data | self._place_and_files(attempt, attempt, evidence)

    def _part_data(
        self, attempt: Attempt, part: EndedPart, evidence: EvidenceReader | None
    ) -> dict[str, Any]:
        has_ranks = any(other.rank for other in attempt.parts if other.role == part.role)
        had_cause = _had_cause(attempt, part)
        return {
            "role": printable(f"{part.role} rank {part.rank}" if has_ranks else part.role),
            "status": get_status(attempt.ending if had_cause else part.ending).rank,
            "hadCause": had_cause,
            **self._place_and_files(attempt, part, evidence),
        }

    def _place_and_files(
        self, attempt: Attempt, part: Attempt | EndedPart, evidence: EvidenceReader | None
    ) -> dict[str, Any]:
        """Return the data of one part, or of a whole attempt that lists no parts."""
        paths = {"log": part.log, "stacks": part.stacks}
        return {
            "location": self.string_table.add(describe.format_location(part.node, part.gpus)),
            "tracks": self.tracks.indexes(attempt.all_parts if isinstance(part, Attempt) else [part]),
            **{name: printable(path) for name, path in paths.items() if path},
            **(evidence.read_files(attempt, part.log, part.stacks) if evidence else {}),
        }

    def _details_data(self, details: list[Detail]) -> dict[str, Any]:
        pairs = [(label, self.string_table.add(text)) for label, text in details[:40] if text]
        return {"details": pairs} if pairs else {}


def _had_cause(attempt: Attempt, part: EndedPart) -> bool:
    cause = attempt.cause
    return cause is not None and cause.part in (None, str(part)) and part.log == attempt.log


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
    return details + describe.engine_details(attempt) + describe.pytest_details(attempt)
