"""Tells the person who waits what happens in a run, as it happens."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Self, TextIO

from matrixrun.core import events
from matrixrun.core.plural import plural
from matrixrun.judge.run import CellRecord, Run
from matrixrun.report import account, lines
from matrixrun.report.closing import closing_lines
from matrixrun.report.commands import rerun_command
from matrixrun.report.progress import Progress
from matrixrun.report.screen import Line, open_screen, plain
from matrixrun.report.text import duration

_REDRAW = 0.1
# Some CI systems end a job that prints nothing for ten minutes.
_HEARTBEAT = 60.0
_MOST_SKIPS = 60
_MOST_LEAKS = 5


def summary(run: Run, folder: Path) -> str:
    """The closing summary as plain text."""
    return plain(closing_lines(run, folder)).lstrip("\n")


class Terminal:
    """A listener. Entering prints the header, and leaving takes the progress away."""

    def __init__(
        self, run: Run, folder: Path, stream: TextIO, clock: Callable[[], float] = time.time
    ) -> None:
        self._run = run
        self._folder = lines.near(folder)
        self._screen = open_screen(stream)
        self._clock = clock
        self._progress = Progress(run)
        self._skips: list[CellRecord] = []
        self._drawn = 0.0
        self._written = clock()

    def __enter__(self) -> Self:
        self._write(self._header())
        return self

    def __exit__(self, *_: object) -> None:
        self._screen.close()
        self._write([])

    def __call__(self, event: events.Event) -> None:
        self._progress.hear(event)
        records = self._run.records
        match event:
            case events.CellSkipped():
                # Held back until something else happens, to be shown by reason.
                self._skips.append(records[event.cell])
            case events.RunResumed():
                left = self._run.started.cells - self._progress.done
                self._write([lines.entry("resumed", "bold", f"{plural(left, 'cell')} left to run")])
            case events.AttemptEnded():
                self._write(self._leaks(records[event.cell]))
            case events.RetryDecided(again=True):
                self._write(self._retry(records[event.cell], event))
            case events.CellFinished():
                self._write(self._finished(records[event.cell]))
            case events.Noticed():
                word = ("warning", "yellow") if event.warning else ("note", "dim")
                self._write(lines.headed(*word, event.text))
            case events.AttemptStarted() | events.RunEnded():
                self._write([])

    def tick(self) -> None:
        self._write([])
        now = self._clock()
        if self._screen.live:
            if abs(now - self._drawn) >= _REDRAW:
                self._drawn = now
                bar = "#-" if self._screen.ascii_only else "━─"
                self._screen.show_progress([[], *self._progress.show(now, bar=bar)])
        elif now - self._written >= _HEARTBEAT:
            status, *running = self._progress.show(now)
            self._write([lines.entry("waiting", "", "") + status, *running[:5]])

    def show_summary(self) -> None:
        """`summary`, in colour where there is any, and safe on a closed or ASCII-only stream."""
        self._screen.close()
        self._write(closing_lines(self._run, self._folder, ascii_only=self._screen.ascii_only))

    def _write(self, found: list[Line]) -> None:
        if self._skips:
            found, self._skips = self._skipped() + found, []
        if found:
            self._written = self._clock()
            self._screen.write(found)

    def _header(self) -> list[Line]:
        started = self._run.started
        gpus = sum(len(node.gpus) for node in started.nodes)
        hardware = [plural(gpus, "GPU")] if gpus else []
        hardware.append(plural(sum(node.cpus for node in started.nodes), "core"))
        text = f": {plural(started.cells, 'cell')}"
        if started.nodes:
            text += f" on {plural(len(started.nodes), 'node')} ({', '.join(hardware)})"
        if started.makespan:
            text += f", planned to take {duration(started.makespan)}"
        suites = ", ".join(suite.name for suite in started.suites)
        return [
            [(f"matrixrun {suites}", "bold"), (text, "")],
            [("Reports: ", "dim"), (str(self._folder), "")],
            [],
        ]

    def _skipped(self) -> list[Line]:
        groups: dict[tuple[tuple[str, str], str], list[CellRecord]] = {}
        for record in self._skips:
            judgement = self._run.judgement(record)
            links = "".join(
                f" ({rule.link})" for rule in judgement.rules if rule.link not in judgement.reason
            )
            groups.setdefault((lines.verdict_word(judgement), judgement.reason + links), []).append(record)
        shown = len(self._skips) if len(self._skips) <= _MOST_SKIPS else 2
        found = []
        for (word, reason), group in list(groups.items())[:_MOST_SKIPS]:
            found += [lines.entry(*word, lines.name_of(self._run, record.cell)) for record in group[:shown]]
            if len(group) > shown:
                found.append(lines.entry(*word, f"... and {len(group) - shown:,} more"))
            found += lines.paragraph(reason, "dim")
        if rest := sum(map(len, list(groups.values())[_MOST_SKIPS:])):
            found.append(
                lines.entry("skipped", "cyan", f"... and {rest:,} more, with reasons in results.json")
            )
        return found

    def _leaks(self, record: CellRecord) -> list[Line]:
        if not (leaks := [text for _, text in account.leaks_of(record.attempts[-1:])]):
            return []
        if len(leaks) > _MOST_LEAKS:
            leaks[_MOST_LEAKS:] = [f"... and {len(leaks) - _MOST_LEAKS:,} more"]
        return [
            lines.entry("leak", "yellow", lines.name_of(self._run, record.cell)),
            *lines.paragraph("\n".join(leaks)),
        ]

    def _retry(self, record: CellRecord, retry: events.RetryDecided) -> list[Line]:
        wait = f"in {duration(retry.delay)}" if retry.delay else ""
        found = [lines.entry("retry", "yellow", lines.name_of(self._run, record.cell), wait)]
        details = [("why", retry.reason)]
        for attempt in record.attempts[-1:]:
            found += lines.paragraph(str(attempt.cause)) if attempt.cause else []
            details += account.files_of(attempt, self._folder)
        return found + lines.details(details)

    def _finished(self, record: CellRecord) -> list[Line]:
        run, judgement = self._run, self._run.judgement(record)
        aside = f"{duration(account.seconds_of(record))}  [{self._progress.done}/{run.started.cells}]"
        found = [lines.entry(*lines.verdict_word(judgement), lines.name_of(run, record.cell), aside)]
        if judgement.reason:
            found += lines.paragraph(judgement.reason, "red" if judgement.red else "dim")
        if judgement.red:
            details = account.evidence(judgement, self._folder)
            retry = record.retries.get(record.last_number)
            if retry and not retry.again and len(record.attempts) > 1:
                details.append(("note", f"Not retried again: {retry.reason}"))
            details.append(("rerun", rerun_command(run, record.cell, ascii_only=self._screen.ascii_only)))
            found += lines.details(details)
        return found
