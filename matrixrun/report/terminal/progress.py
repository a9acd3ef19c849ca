"""A run's progress, updated event by event so that drawing it is equally fast for any number of cells."""

from collections import Counter

from matrixrun.core import events
from matrixrun.core.plural import plural
from matrixrun.report.describe import display_name, format_location, total_seconds
from matrixrun.report.terminal import lines
from matrixrun.report.terminal.screen import Line
from matrixrun.report.text import format_duration
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Verdict

_BAR_WIDTH = 20


class Progress:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._counts: Counter[Verdict] = Counter()
        self._running: dict[str, events.AttemptStarted] = {}  # By cell key.
        self._total_estimate = self._unfinished_estimate = 0.0
        self._passed_estimate = self._passed_seconds = 0.0
        for record in run.records.values():
            self._add_planned(record)
            if record.finished:
                self._add_finished(record)

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.CellPlanned():
                self._add_planned(self._run.records[event.cell.key])
            case events.AttemptStarted():
                self._running[event.cell] = event
            case events.AttemptEnded():
                self._running.pop(event.cell, None)
            case events.CellFinished() | events.CellSkipped():
                self._add_finished(self._run.records[event.cell])

    @property
    def done(self) -> int:
        return self._counts.total()

    def seconds_left(self, now: float) -> float | None:
        """Scale the remaining schedule by the pace of the cells so far. None if there are no estimates."""
        if self._total_estimate <= 0:
            return None
        pace = self._passed_seconds / self._passed_estimate if self._passed_estimate else 1.0
        work, longest = self._unfinished_estimate * pace, 0.0
        for attempt in self._running.values():
            expected = _estimate(self._run.records[attempt.cell]) * pace
            spent = min(now - attempt.time, expected)
            work, longest = work - spent, max(longest, expected - spent)
        return max(work * self._run.started.makespan / self._total_estimate, longest)

    def render(self, now: float, *, bar: str = "") -> list[Line]:
        """Return the totals, then the running cells, oldest first. `bar` is the filled and empty glyph."""
        total = self._run.started.cells
        status: Line = [(f"{self.done:,}/{total:,} done, {len(self._running):,} running", "bold")]
        if bar:
            filled = _BAR_WIDTH * self.done // max(total, 1)
            status[:0] = [(bar[0] * filled, "cyan"), (bar[1] * (_BAR_WIDTH - filled) + "  ", "dim")]
        if (left := self.seconds_left(now)) and left >= 1:
            status.append((f", about {format_duration(round(left)).replace('.0', '')} left", ""))
        if self.done:
            status += [(": ", ""), *lines.counts_line(self._counts)]
        return [status, *(self._running_line(attempt, now) for attempt in self._running.values())]

    def _running_line(self, attempt: events.AttemptStarted, now: float) -> Line:
        record = self._run.records[attempt.cell]
        where = format_location(attempt.node if len(self._run.started.nodes) > 1 else "", attempt.gpus)
        if len(attempt.parts) > 1:
            nodes = {part.node for part in attempt.parts}
            where = f"{len(attempt.parts)} parts on {plural(len(nodes), 'node')}"
        suffix = ", ".join(filter(None, (where, f"attempt {attempt.number}" if attempt.number > 1 else "")))
        # The id comes last, because a narrow terminal cuts off the end of a line.
        return [
            *lines.status_line(record.phase, "blue", f"{format_duration(now - attempt.time):>6}", suffix),
            (f"  {display_name(self._run, record.cell)}", ""),
        ]

    def _add_planned(self, record: CellRecord) -> None:
        self._total_estimate += _estimate(record)
        self._unfinished_estimate += _estimate(record)

    def _add_finished(self, record: CellRecord) -> None:
        verdict = self._run.judgement(record).verdict
        self._counts[verdict] += 1
        self._unfinished_estimate -= _estimate(record)
        # Only passed cells set the pace, since a failure may end early.
        if verdict == "passed":
            self._passed_estimate += _estimate(record)
            self._passed_seconds += total_seconds(record)


def _estimate(record: CellRecord) -> float:
    return record.slot.end - record.slot.start if record.slot else 0.0
