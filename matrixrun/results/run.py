"""The state of a run, built from its events as they happen or as they are read from the journal."""

import datetime
from dataclasses import dataclass, field

from matrixrun.cell.driver import Driver, driver_traits
from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.environment import Environment
from matrixrun.core.errors import ExitCode
from matrixrun.results.verdict import Judgement, failed_over_rounds, judge, judge_skip, with_comparison

_STOP_REASONS: dict[events.Stop, str] = {
    "interrupted": "the run was interrupted",
    "terminated": "the run was terminated",
    "max_failures": "the run reached max_failures",
    "budget": "the run was out of budget",
    "broken": "the run broke",
    "shard_missing": "a shard is missing",
}


@dataclass
class CellRecord:
    """Everything that has happened to one cell so far."""

    cell: Cell
    slot: events.Slot | None = None
    attempts: list[Attempt] = field(default_factory=list)
    retries: dict[int, events.RetryDecided] = field(default_factory=dict)  # Keyed by the preceding attempt.
    skip: events.CellSkipped | None = None
    comparisons: dict[int, events.CellCompared] = field(default_factory=dict)  # By the attempt's number.
    phase: str = "start"
    last_number: int = 0  # The number of the latest attempt, which may still be running.
    finished: bool = False
    trend: str = ""  # What the history shows, such as "flaky in 3 of 20 runs".
    changes: events.ChangesFound | None = None
    environments: dict[int, str] = field(default_factory=dict)  # Their ids, by the attempt's number.
    metric_history: tuple[events.PastMetrics, ...] = ()

    @property
    def traits(self) -> type[Driver]:
        """The traits of the cell's driver."""
        return driver_traits(CellConfig(self.cell.config).driver)

    @property
    def compared_attempts(self) -> list[Attempt]:
        """The attempts, with those whose comparison failed shown as failures.

        If a gate failed over all rounds, the earlier ones are left out, since they did not pass that gate.
        """
        attempts = [
            with_comparison(attempt, self.comparisons.get(attempt.number)) for attempt in self.attempts
        ]
        if any(map(failed_over_rounds, self.comparisons.values())):
            return [attempt for attempt in attempts if attempt.ending != "passed"]
        return attempts


class Run:
    """A run's cells and their attempts. Verdicts are computed on demand, and never stored."""

    def __init__(self, started: events.RunStarted) -> None:
        self.started = started
        self.last_start = started.time  # When the run started or was last resumed.
        self.ended: events.RunEnded | None = None
        self.records: dict[str, CellRecord] = {}  # By `Cell.key`.
        self.notices: list[events.Noticed] = []
        self.environments: dict[str, Environment] = {}  # By id.
        # Rule expiry uses the day of the run, so that its verdicts do not change later.
        self.today = date_from_timestamp(started.time)

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.CellPlanned():
                self.records[event.cell.key] = CellRecord(event.cell, event.slot)
            case events.RunResumed():
                self.last_start, self.ended = event.time, None
            case events.EnvironmentListed():
                self.environments[event.id] = event.environment
            case events.ChangesFound():
                for key in event.cells:
                    self.records[key].changes = event
            case events.Noticed():
                self.notices.append(event)
            case events.RunEnded():
                self.ended = event
            case events.RunStarted():
                pass
            case _:
                self._update_record(self.records[event.cell], event)

    @staticmethod
    def _update_record(record: CellRecord, event: events.Event) -> None:
        match event:
            case events.CellSkipped():
                record.skip, record.finished = event, True
            case events.AttemptStarted():
                record.phase, record.last_number = "start", event.number
                if event.environment:
                    record.environments[event.number] = event.environment
            case events.PhaseReached():
                record.phase = event.phase
            case events.AttemptEnded():
                record.attempts.append(event.attempt)
                record.last_number = event.attempt.number
            case events.RetryDecided():
                record.retries[event.attempt or record.last_number] = event
            case events.CellCompared():
                record.comparisons[event.attempt or record.last_number] = event
            case events.CellFinished():
                record.finished = True
            case events.TrendFound():
                record.trend = event.text
            case events.MetricHistoryFound():
                record.metric_history = event.runs

    def environment_of(self, record: CellRecord, attempt: Attempt | None) -> Environment | None:
        """Return an attempt's environment. There is none if it was not built, or in an older journal."""
        return self.environments.get(record.environments.get(attempt.number, "")) if attempt else None

    def judgement(self, record: CellRecord) -> Judgement:
        settings = self.started.settings
        if not record.finished:
            return Judgement("not_run", reason=self.cut_short or "it has not finished")
        if record.skip is None:
            return judge(record.cell, record.attempts, record.comparisons, settings, self.today)
        # A rule may skip a later round or a retry on another node. That does not undo a failure.
        if any(attempt.counts for attempt in record.attempts):
            earlier = judge(record.cell, record.attempts, record.comparisons, settings, self.today)
            if earlier.verdict in ("failed", "timeout"):
                return earlier
        return judge_skip(record.cell, record.skip, settings)

    @property
    def cut_short(self) -> str | None:
        """Why the run is incomplete, or None if it reached its normal end."""
        if self.ended is None:
            return "the run did not reach its end"
        if self.ended.stop is None:
            return None
        return _STOP_REASONS[self.ended.stop] + (f": {self.ended.detail}" if self.ended.detail else "")

    @property
    def exit_code(self) -> ExitCode:
        stop_codes = {
            "interrupted": ExitCode.INTERRUPTED,
            "terminated": ExitCode.TERMINATED,
            "broken": ExitCode.BROKEN,
        }
        if self.ended and self.ended.stop in stop_codes:
            return stop_codes[self.ended.stop]
        judgements = map(self.judgement, self.records.values())
        unfinished = self.ended is None or self.ended.stop == "shard_missing"
        incomplete = unfinished or len(self.records) < self.started.cells
        if incomplete or any(judgement.red or judgement.verdict == "not_run" for judgement in judgements):
            return ExitCode.RED
        return (
            ExitCode.OK if any(record.attempts for record in self.records.values()) else ExitCode.NOTHING_RAN
        )


def date_from_timestamp(time: float) -> datetime.date:
    return datetime.datetime.fromtimestamp(time, datetime.UTC).date()
