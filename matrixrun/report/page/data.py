"""What the page's scripts are told: the cells, their axes, and when and where each ran."""

import bisect
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import has_model
from matrixrun.core.masking import Secrets
from matrixrun.core.units import size
from matrixrun.judge.run import CellRecord, Run
from matrixrun.judge.verdict import Judgement
from matrixrun.report import account
from matrixrun.report.account import Detail, Judged
from matrixrun.report.commands import rerun_parts
from matrixrun.report.findings import failure_rate
from matrixrun.report.lines import name_of
from matrixrun.report.page.evidence import Evidence
from matrixrun.report.page.looks import LOOKS, look_of
from matrixrun.report.page.texts import Texts, spelt
from matrixrun.report.text import printable

MAX_CELLS = 20_000
_MAX_ATTEMPTS, _ATTEMPTS_OF_A_CELL = 40_000, 200
_TEXT_ROOM = 4 * 2**20
# Reading a file for each of thousands of cells that simply passed would slow every run's end.
_PASSED_WITH_EVIDENCE = 100
_LONGEST_PAUSE = 10.0


def page_data(run: Run, judged: Judged, folder: Path, secrets: Secrets) -> dict[str, Any]:
    """A cell's `number` is its place in the run. Where there are too many, the worst are kept."""
    order = sorted(range(len(judged)), key=lambda n: look_of(judged[n][1].verdict, judged[n][1].red).rank)
    kept = order[:MAX_CELLS]
    maker = _Maker(run, [judged[number][0] for number in sorted(kept)])
    troubled = sum(judgement.cause is not None for _, judgement in judged)
    evidence = Evidence(folder, troubled, secrets)
    numbers = {key: number for number, key in enumerate(run.records)}
    cells = []
    for place, number in enumerate(kept):
        record, judgement = judged[number]
        wanted = judgement.cause or place < troubled + _PASSED_WITH_EVIDENCE
        cell = maker.cell(record, judgement, evidence if wanted else None)
        cells.append({"number": number, "baseline": numbers.get(record.cell.baseline or ""), **cell})
    axes = [{"key": spelt(key, 100), "values": list(values)} for key, values in maker.axes.items()]
    sizes = [len(values) for values in maker.axes.values()]
    return {
        "looks": [look._asdict() for look in LOOKS.values()],
        "axes": axes,
        "grid": sorted(range(len(axes)), key=lambda at: (sizes[at] < 2, sizes[at] > 50, -sizes[at]))[:2],
        "tracks": maker.track_names(),
        "config": maker.common,
        "cells": cells,
        "texts": maker.texts.all,
    }


class _Maker:
    def __init__(self, run: Run, records: list[CellRecord]) -> None:
        self._run = run
        self._clock = _Clock(run)
        self._attempts_left = _MAX_ATTEMPTS
        self.texts = Texts(_TEXT_ROOM)
        self._first = records[0].cell.config if records else {}
        self.common = self.texts.config(self._first)
        self.tracks: dict[tuple[str, str | None], int] = {}
        if any(attempt.gpus for record in records for attempt in record.attempts):
            # A GPU that no cell used is idle time too.
            for node in run.started.nodes:
                self._tracks(node.name, tuple(gpu.id for gpu in node.gpus))
        self.axes: dict[str, dict[str, int]] = defaultdict(dict)
        self._values = {record.cell.key: self._values_of(record) for record in records}

    def cell(self, record: CellRecord, judgement: Judgement, evidence: Evidence | None) -> dict[str, Any]:
        cell, slot, index = record.cell, record.slot, self.texts.index
        config = cell.config_with(record.attempts[-1].workarounds if record.attempts else ())
        own = {key: part for key, part in config.items() if part is not self._first.get(key)}
        most = max(min(_ATTEMPTS_OF_A_CELL, self._attempts_left), 1)
        attempts = record.attempts[-most:]
        self._attempts_left -= len(attempts)
        found: dict[str, Any] = {
            "name": printable(name_of(self._run, cell)),
            "look": look_of(judgement.verdict, judgement.red).rank,
            "reason": index(judgement.reason),
            "axes": [self._values[cell.key].get(key, -1) for key in self.axes],
            "rerun": [index(part, 2**17) for part in rerun_parts(self._run, cell)],
            "config": {key: at for key, at in self.texts.config(own).items() if self.common.get(key) != at},
            "attempts": [self._attempt(record, attempt, evidence) for attempt in attempts],
        }
        if judgement.attempt and judgement.verdict != "flaky":
            found["decider"] = judgement.attempt.number
        details = [("rounds", failure_rate(record)), ("history", record.trend)]
        details += [("note", note) for note in judgement.notes]
        details += [("rule", str(rule)) for rule in judgement.rules]
        if len(attempts) < len(record.attempts):
            details.append(("note", f"Only the last {len(attempts)} attempts are shown here."))
        found |= self._details(details)
        if slot:
            tracks = self._tracks(slot.node, slot.gpus)
            found["slot"] = {
                "start": round(slot.start, 3),
                "seconds": round(slot.end - slot.start, 3),
                "tracks": tracks,
            }
        if evidence and has_model(config):
            found["answers"] = evidence.answers(record, self._run.records.get(cell.baseline or ""))
        return found

    def track_names(self) -> list[str]:
        several = len({node for node, _ in self.tracks}) > 1
        return [
            spelt((f"{node} " if several else "") + ("CPU" if gpu is None else f"GPU {gpu}"), 60)
            for node, gpu in self.tracks
        ]

    def _values_of(self, record: CellRecord) -> dict[str, int]:
        suite = {"suite": record.cell.suite} if len(self._run.started.suites) > 1 else {}
        return {
            key: self.axes[key].setdefault(spelt(value, 80), len(self.axes[key]))
            for key, value in {**suite, **record.cell.axes}.items()
        }

    def _attempt(self, record: CellRecord, attempt: Attempt, evidence: Evidence | None) -> dict[str, Any]:
        found = {
            "number": attempt.number,
            "look": look_of(attempt.ending).rank,
            "start": round(self._clock.since_start(attempt.start), 3),
            "seconds": round(max(attempt.seconds, 0), 3),
            "place": self.texts.index(account.place(attempt.node, attempt.gpus)),
            "tracks": self._tracks(attempt.node, attempt.gpus) if attempt.node else [],
            **{
                name: printable(path)
                for name, path in (("log", attempt.log), ("stacks", attempt.stacks))
                if path
            },
            **self._details(_details_of(record, attempt)),
            **(evidence.of_attempt(attempt) if evidence else {}),
        }
        if (before := record.retries.get(attempt.number - 1)) and before.again:
            found["retry"] = True
        return found

    def _details(self, details: list[Detail]) -> dict[str, Any]:
        found = [(label, self.texts.index(text)) for label, text in details[:40] if text]
        return {"details": found} if found else {}

    def _tracks(self, node: str, gpus: tuple[str, ...]) -> list[int]:
        return [self.tracks.setdefault((node, gpu), len(self.tracks)) for gpu in gpus or (None,)]


def _details_of(record: CellRecord, attempt: Attempt) -> list[Detail]:
    details = []
    if cause := attempt.cause:
        details += [
            ("cause", str(cause)),
            ("at", cause.code or ""),
            ("kind", f"{cause.kind}, in phase {attempt.phase}"),
        ]
    if retry := record.retries.get(attempt.number):
        details.append(("retried" if retry.again else "not retried", retry.reason))
    details += account.leaks_of([attempt]) + [("note", note) for note in attempt.notes]
    details.append(("metrics", ", ".join(itertools.starmap(_metric, attempt.metrics.items()))))
    return [*details, ("versions", ", ".join(map(" ".join, (attempt.facts.versions or {}).items())))]


def _metric(name: str, value: float) -> str:
    return f"{name} {size(value)}" if name.endswith(("memory", "bytes")) else f"{name} {value:g}"


class _Clock:
    """Seconds from the run's start, less the pauses of a resumed run, which could be days."""

    def __init__(self, run: Run) -> None:
        reached = run.started.time
        self._from, self._zeros = [float("-inf")], [reached]
        if run.began != run.started.time:
            spans = sorted((a.start, a.end) for record in run.records.values() for a in record.attempts)
            for start, end in spans:
                if start - reached > _LONGEST_PAUSE:
                    self._from.append(start)
                    self._zeros.append(self._zeros[-1] + start - reached)
                reached = max(reached, end)

    def since_start(self, time: float) -> float:
        return max(time - self._zeros[bisect.bisect_right(self._from, time) - 1], 0.0)
