"""Prints a run's events to the terminal as they happen."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TextIO

from matrixrun.core import events
from matrixrun.core.plural import plural
from matrixrun.report import describe
from matrixrun.report.commands import cell_commands
from matrixrun.report.describe import display_name
from matrixrun.report.gates import describe_main_metrics
from matrixrun.report.terminal import lines
from matrixrun.report.terminal.progress import Progress
from matrixrun.report.terminal.screen import Line, open_screen
from matrixrun.report.terminal.summary import closing_lines
from matrixrun.report.text import format_duration
from matrixrun.results.run import CellRecord, Run

_REDRAW_SECONDS = 0.1
# Some CI systems end a job that prints nothing for ten minutes.
_HEARTBEAT_SECONDS = 60.0
_MAX_SKIPS = 60
_MAX_LEAKS = 5


class TerminalReporter:
    """An event listener that prints. Entering it prints the header, and leaving removes the progress bar."""

    def __init__(
        self,
        run: Run,
        folder: Path,
        stream: TextIO,
        clock: Callable[[], float] = time.time,
        *,
        progress: bool = True,
    ) -> None:
        self._run = run
        self._folder = lines.relative_to_cwd(folder)
        self._screen = open_screen(stream)
        self._clock = clock
        self._progress, self._shows_progress = Progress(run), progress
        self._pending_skips: list[CellRecord] = []
        self._last_drawn = 0.0
        self._last_written = clock()

    def __enter__(self) -> Self:
        self._write(self._header_lines())
        return self

    def __exit__(self, *_: object) -> None:
        self._screen.close()
        self._write()

    def __call__(self, event: events.Event) -> None:
        self._progress.on_event(event)
        records = self._run.records
        match event:
            case events.CellSkipped():
                # Skips are buffered until the next output, so that they can be grouped by reason.
                self._pending_skips.append(records[event.cell])
            case events.RunResumed():
                remaining = plural(self._run.started.cells - self._progress.done, "cell")
                self._write([lines.status_line("resumed", "bold", f"{remaining} left to run")])
            case events.AttemptEnded():
                self._write(self._leak_lines(records[event.cell]))
            case events.RetryDecided(again=True):
                self._write(self._retry_lines(records[event.cell], event))
            case events.CellFinished():
                self._write(self._verdict_lines(records[event.cell]))
            case events.Noticed():
                word = ("warning", "yellow") if event.warning else ("note", "dim")
                self._write(lines.status_paragraph(*word, event.text))
            case events.AttemptStarted() | events.RunEnded():
                self._write()

    def tick(self) -> None:
        """Redraw the progress bar. Without a live terminal, print a status line after a long silence."""
        self._write()
        if not self._shows_progress:
            return
        now = self._clock()
        if self._screen.live:
            if abs(now - self._last_drawn) >= _REDRAW_SECONDS:
                self._last_drawn = now
                bar = "#-" if self._screen.ascii_only else "━─"
                self._screen.show_progress([[], *self._progress.render(now, bar=bar)])
        elif now - self._last_written >= _HEARTBEAT_SECONDS:
            status, *running = self._progress.render(now)
            self._write([lines.status_line("waiting", "", "") + status, *running[:5]])

    def show_summary(self) -> None:
        """Print the closing summary. Safe on a closed or ASCII-only stream."""
        self._screen.close()
        self._write(closing_lines(self._run, self._folder, ascii_only=self._screen.ascii_only))

    def _write(self, output: Sequence[Line] = ()) -> None:
        """Print any buffered skips, then `output`."""
        if self._pending_skips:
            output, self._pending_skips = [*self._skip_lines(), *output], []
        if output:
            self._last_written = self._clock()
            self._screen.write(output)

    def _header_lines(self) -> list[Line]:
        started = self._run.started
        gpus = sum(len(node.gpus) for node in started.nodes)
        hardware = [plural(gpus, "GPU")] if gpus else []
        hardware.append(plural(sum(node.cpus for node in started.nodes), "core"))
        text = f": {plural(started.cells, 'cell')}"
        if started.nodes:
            text += f" on {plural(len(started.nodes), 'node')} ({', '.join(hardware)})"
        if started.makespan:
            text += f", planned to take {format_duration(started.makespan)}"
        suites = ", ".join(suite.name for suite in started.suites)
        return [
            [(f"matrixrun {suites}", "bold"), (text, "")],
            [("Reports: ", "dim"), (str(self._folder), "")],
            [],
        ]

    def _skip_lines(self) -> list[Line]:
        groups: dict[tuple[tuple[str, str], str], list[CellRecord]] = {}
        for record in self._pending_skips:
            judgement = self._run.judgement(record)
            reason = describe.reason_with_links(judgement)
            groups.setdefault((lines.verdict_word(judgement), reason), []).append(record)
        per_group = len(self._pending_skips) if len(self._pending_skips) <= _MAX_SKIPS else 2
        output = []
        for (word, reason), group in list(groups.items())[:_MAX_SKIPS]:
            output += [
                lines.status_line(*word, display_name(self._run, record.cell)) for record in group[:per_group]
            ]
            if len(group) > per_group:
                output.append(lines.status_line(*word, f"... and {len(group) - per_group:,} more"))
            output += lines.paragraph(reason, "dim")
        if omitted := sum(map(len, list(groups.values())[_MAX_SKIPS:])):
            more = f"... and {omitted:,} more, with reasons in results.json"
            output.append(lines.status_line("skipped", "cyan", more))
        return output

    def _leak_lines(self, record: CellRecord) -> list[Line]:
        if not (leaks := [text for _, text in describe.leak_details(record.attempts[-1:])]):
            return []
        if len(leaks) > _MAX_LEAKS:
            leaks[_MAX_LEAKS:] = [f"... and {len(leaks) - _MAX_LEAKS:,} more"]
        return [
            lines.status_line("leak", "yellow", display_name(self._run, record.cell)),
            *lines.paragraph("\n".join(leaks)),
        ]

    def _retry_lines(self, record: CellRecord, retry: events.RetryDecided) -> list[Line]:
        wait = f"in {format_duration(retry.delay)}" if retry.delay else ""
        output = [lines.status_line("retry", "yellow", display_name(self._run, record.cell), wait)]
        details = [("why", retry.reason)]
        for attempt in record.attempts[-1:]:
            output += lines.paragraph(str(attempt.cause)) if attempt.cause else []
            details += describe.part_details(attempt.cause) + describe.file_details(attempt, self._folder)
        return output + lines.detail_lines(details)

    def _verdict_lines(self, record: CellRecord) -> list[Line]:
        run, judgement = self._run, self._run.judgement(record)
        duration = format_duration(describe.total_seconds(record))
        name = display_name(run, record.cell)
        suffix = f"{duration}  [{self._progress.done}/{run.started.cells}]"
        output = [lines.status_line(*lines.verdict_word(judgement), name, suffix)]
        if judgement.reason:
            output += lines.paragraph(judgement.reason, "red" if judgement.red else "dim")
        if not judgement.red and (metrics := describe_main_metrics(record)):
            output += lines.paragraph(metrics)
        if judgement.red:
            details = describe.verdict_details(judgement, self._folder)
            retry = record.retries.get(record.last_number)
            if retry and not retry.again and len(record.attempts) > 1:
                details.append(("note", f"Not retried again: {retry.reason}"))
            details += cell_commands(run, record.cell, ascii_only=self._screen.ascii_only).items()
            output += lines.detail_lines(details)
        return output
