"""A run as its events tell it, live or read back from its folder."""

import datetime
from dataclasses import dataclass, field

from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import Cell
from matrixrun.core.errors import Exit
from matrixrun.judge.verdict import Judgement, judge, judge_skip

_STOPS: dict[events.Stop, str] = {
    "interrupted": "the run was interrupted",
    "terminated": "the run was terminated",
    "max_failures": "the run reached max_failures",
    "budget": "the run was out of budget",
    "broken": "the run broke",
    "shard_missing": "a shard is missing",
}


@dataclass
class CellRecord:
    cell: Cell
    slot: events.Slot | None = None
    attempts: list[Attempt] = field(default_factory=list)
    retries: dict[int, events.RetryDecided] = field(default_factory=dict)  # By the attempt that they follow.
    skip: events.CellSkipped | None = None
    comparison: events.CellCompared | None = None
    running: events.AttemptStarted | None = None
    phase: str = "start"
    last_number: int = 0
    finished: bool = False
    trend: str = ""


class Run:
    def __init__(self, started: events.RunStarted) -> None:
        self.started = started
        self.began = started.time  # Or when it was last resumed.
        self.ended: events.RunEnded | None = None
        self.records: dict[str, CellRecord] = {}
        self.notices: list[events.Noticed] = []
        # Rules expire by the day of the run, so that its verdicts read the same next year.
        self.today = day_of(started.time)

    def hear(self, event: events.Event) -> None:
        match event:
            case events.CellPlanned():
                self.records[event.cell.key] = CellRecord(event.cell, event.slot)
            case events.RunResumed():
                self.began, self.ended = event.time, None
                for record in self.records.values():
                    record.running = None
            case events.Noticed():
                self.notices.append(event)
            case events.RunEnded():
                self.ended = event
            case events.RunStarted():
                pass
            case _:
                self._hear_of_cell(self.records[event.cell], event)

    @staticmethod
    def _hear_of_cell(record: CellRecord, event: events.Event) -> None:
        match event:
            case events.CellSkipped():
                record.skip, record.finished = event, True
            case events.AttemptStarted():
                record.running, record.phase, record.last_number = event, "start", event.number
            case events.PhaseReached():
                record.phase = event.phase
            case events.AttemptEnded():
                record.attempts.append(event.attempt)
                record.running, record.last_number = None, event.attempt.number
            case events.RetryDecided():
                record.retries[record.last_number] = event
            case events.CellCompared():
                record.comparison = event
            case events.CellFinished():
                record.finished = True
            case events.TrendFound():
                record.trend = event.text

    def judgement(self, record: CellRecord) -> Judgement:
        settings = self.started.settings
        if record.skip:
            return judge_skip(record.cell, record.skip, settings)
        if not record.finished:
            return Judgement("not_run", reason=self.cut_short or "it has not finished")
        return judge(record.cell, record.attempts, record.comparison, settings, self.today)

    @property
    def cut_short(self) -> str | None:
        """Why the run is not whole, if it is not."""
        if self.ended is None:
            return "the run did not reach its end"
        if self.ended.stop is None:
            return None
        return _STOPS[self.ended.stop] + (f": {self.ended.detail}" if self.ended.detail else "")

    @property
    def exit_code(self) -> Exit:
        stops = {"interrupted": Exit.INTERRUPTED, "terminated": Exit.TERMINATED, "broken": Exit.BROKEN}
        if self.ended and self.ended.stop in stops:
            return stops[self.ended.stop]
        judgements = map(self.judgement, self.records.values())
        unended = self.ended is None or self.ended.stop == "shard_missing"
        partial = unended or len(self.records) < self.started.cells
        if partial or any(j.red or j.verdict == "not_run" for j in judgements):
            return Exit.RED
        return Exit.OK if any(record.attempts for record in self.records.values()) else Exit.NOTHING_RAN


def day_of(time: float) -> datetime.date:
    return datetime.datetime.fromtimestamp(time, datetime.UTC).date()
