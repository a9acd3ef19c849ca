"""How far a run is, kept up event by event so that showing it costs the same at any size."""

from collections import Counter

from matrixrun.core import events
from matrixrun.judge.run import CellRecord, Run
from matrixrun.judge.verdict import Verdict
from matrixrun.report import lines
from matrixrun.report.account import place, seconds_of
from matrixrun.report.screen import Line
from matrixrun.report.text import duration

_BAR = 20


class Progress:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._counts: Counter[Verdict] = Counter()
        self._running: dict[str, CellRecord] = {}
        # Seconds of cells: estimated for all, for the unfinished, for those that ran, and what those took.
        self._planned = self._left = self._expected = self._taken = 0.0
        for record in run.records.values():
            self._plan(record)
            if record.finished:
                self._finish(record)

    def hear(self, event: events.Event) -> None:
        match event:
            case events.CellPlanned():
                self._plan(self._run.records[event.cell.key])
            case events.AttemptStarted():
                self._running[event.cell] = self._run.records[event.cell]
            case events.AttemptEnded():
                self._running.pop(event.cell, None)
            case events.CellFinished() | events.CellSkipped():
                self._finish(self._run.records[event.cell])

    @property
    def done(self) -> int:
        return self._counts.total()

    def remaining(self, now: float) -> float | None:
        """The schedule's time for what is left, at the pace of the cells so far. None if nothing says."""
        if self._planned <= 0:
            return None
        pace = self._taken / self._expected if self._expected else 1.0
        work, longest = self._left * pace, 0.0
        for record in self._running.values():
            expected = _estimate(record) * pace
            spent = min(now - record.running.time, expected) if record.running else 0.0
            work, longest = work - spent, max(longest, expected - spent)
        return max(work * self._run.started.makespan / self._planned, longest)

    def show(self, now: float, *, bar: str = "") -> list[Line]:
        """The totals, then the running cells, oldest first. `bar` is the full and the empty character."""
        total = self._run.started.cells
        status: Line = [(f"{self.done:,}/{total:,} done, {len(self._running):,} running", "bold")]
        if bar:
            full = _BAR * self.done // max(total, 1)
            status[:0] = [(bar[0] * full, "cyan"), (bar[1] * (_BAR - full) + "  ", "dim")]
        if (left := self.remaining(now)) and left >= 1:
            status.append((f", about {duration(round(left)).replace('.0', '')} left", ""))
        if self.done:
            status += [(": ", ""), *lines.tally(self._counts)]
        return [
            status,
            *(self._row(record, record.running, now) for record in self._running.values() if record.running),
        ]

    def _row(self, record: CellRecord, attempt: events.AttemptStarted, now: float) -> Line:
        where = place(attempt.node if len(self._run.started.nodes) > 1 else "", attempt.gpus)
        aside = ", ".join(filter(None, (where, f"attempt {attempt.number}" if attempt.number > 1 else "")))
        # The id comes last, because a narrow terminal cuts the line's end.
        return [
            *lines.entry(record.phase, "blue", f"{duration(now - attempt.time):>6}", aside),
            (f"  {lines.name_of(self._run, record.cell)}", ""),
        ]

    def _plan(self, record: CellRecord) -> None:
        self._planned += _estimate(record)
        self._left += _estimate(record)

    def _finish(self, record: CellRecord) -> None:
        verdict = self._run.judgement(record).verdict
        self._counts[verdict] += 1
        self._left -= _estimate(record)
        # A cell that fails at once says nothing about how long the others take.
        if verdict == "passed":
            self._expected += _estimate(record)
            self._taken += seconds_of(record)


def _estimate(record: CellRecord) -> float:
    return record.slot.end - record.slot.start if record.slot else 0.0
