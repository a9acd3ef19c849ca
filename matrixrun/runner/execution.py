"""Runs a plan, from its first event to its reports."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import matrixrun
from matrixrun.core import events
from matrixrun.core.errors import RunError
from matrixrun.core.logs import masked_logs
from matrixrun.core.masking import Secrets
from matrixrun.report.terminal.reporter import TerminalReporter
from matrixrun.report.trends import trend_events
from matrixrun.report.writer import PeriodicWriter, write_reports
from matrixrun.results.run import Run
from matrixrun.runner.cluster_session import ClusterSession
from matrixrun.runner.dispatcher import Dispatcher
from matrixrun.runner.planning import RunPlan, expand_for, make_plan
from matrixrun.runner.request import RunRequest
from matrixrun.runner.signals import caught_signals
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.storage.history.store import history_path, record_run
from matrixrun.storage.journal import Journal
from matrixrun.storage.run_folder import create_folder

_STOPS_WITHIN = 60.0
# `make`, `timeout` and CI agents pass a signal on that the whole group has already had.
_SAME_SIGNAL_WITHIN = 1.0


@dataclass(frozen=True)
class FinishedRun:
    run: Run
    folder: Path


def run_request(selection: RunRequest, stream: TextIO) -> FinishedRun:
    with ClusterSession(selection.settings, selection.cwd, selection.conf_dirs) as venue:
        plan = make_plan(*expand_for(selection, venue.nodes), selection.history)
        return run_plan(plan, venue, selection.arguments, selection.cwd, stream)


def run_plan(
    plan: RunPlan, venue: ClusterSession, arguments: tuple[str, ...], cwd: Path, stream: TextIO
) -> FinishedRun:
    venue.prepare(plan)
    with create_folder(plan.settings.reports.dir, cwd) as folder:
        started = events.RunStarted(
            time=time.time(),
            version=matrixrun.__version__,
            arguments=arguments,
            folder=str(cwd),
            settings=plan.settings,
            suites=plan.suites,
            nodes=plan.nodes,
            cells=len(plan.cells),
            left_out=plan.left_out,
            makespan=plan.schedule.makespan,
        )
        slots = plan.schedule.slots
        planned = (events.CellPlanned(cell=cell, slot=slots.get(cell.key)) for cell in plan.cells)
        remarks = (events.Noticed(time=started.time, text=text, warning=False) for text in plan.remarks)
        warnings = (events.Noticed(time=started.time, text=text) for text in plan.warnings)
        secrets = Secrets(arguments, plan.cells, venue.environ)
        run = Run(secrets.mask_start(started))
        return execute_plan(
            run, secrets, [started, *planned, *remarks, *warnings], plan, venue, folder, stream
        )


def execute_plan(
    run: Run,
    secrets: Secrets,
    opening: Iterable[events.Event],
    plan: RunPlan,
    venue: ClusterSession,
    folder: Path,
    stream: TextIO,
) -> FinishedRun:
    """However it ends, the run gets its last event and its reports."""
    cells = {cell.key: cell for cell in plan.cells}
    with (
        masked_logs(secrets.mask),
        caught_signals() as signals,
        Journal(folder) as journal,
        TerminalReporter(run, folder, stream) as terminal,
    ):
        audience = EventBus(run, secrets, journal, PeriodicWriter(run, folder), terminal)
        stop = None
        try:
            for event in (*opening, *plan.skips.values()):
                audience.emit(event)
            if plan.schedule.jobs and not audience.fault:
                with venue.open(plan, folder) as cluster:
                    dispatcher = Dispatcher(
                        run,
                        cells,
                        plan.settings,
                        plan.schedule.jobs,
                        cluster,
                        folder,
                        audience.emit,
                        environ=venue.environ,
                    )
                    stop = _dispatch(dispatcher, audience, signals)
        except RunError as error:
            audience.fault = audience.fault or error
        stop = signals[0] if signals else "broken" if audience.fault else stop
        keys = Fingerprints(venue.environ, cells)
        if (path := history_path(plan.settings, venue.cwd)) and (
            why := record_run(path, run, secrets.mask(folder.name), keys)
        ):
            audience.emit(events.Noticed(time=time.time(), text=why))
        elif path:
            for trend in trend_events(run, path):
                audience.emit(trend)
        audience.emit(events.RunEnded(time=time.time(), stop=stop, detail=str(audience.fault or "")))
        with audience.deferring_errors():
            write_reports(run, folder, secrets)
        # A run whose reports could not be written must not close on "OK".
        if not audience.fault or run.exit_code:
            terminal.show_summary()
    if audience.fault and not signals:
        raise audience.fault
    return FinishedRun(run, folder)


class EventBus:
    """Tells each event to all. A reporter that cannot write ends the run, but not in mid-step."""

    def __init__(
        self,
        run: Run,
        secrets: Secrets,
        journal: Journal,
        refresher: PeriodicWriter,
        terminal: TerminalReporter,
    ) -> None:
        self._secrets, self._refresher, self._terminal = secrets, refresher, terminal
        self._listeners: list[events.Listener] = [run.on_event, journal, refresher, terminal]
        self.fault: RunError | None = None

    def emit(self, event: events.Event) -> None:
        event = self._secrets.mask_event(event)
        for listener in self._listeners:
            try:
                listener(event)
            except RunError as error:
                self.fault = self.fault or error

    def tick(self) -> None:
        self._terminal.tick()
        with self.deferring_errors():
            self._refresher.tick()

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            self.fault = self.fault or error


def _dispatch(dispatcher: Dispatcher, audience: EventBus, signals: list[events.Stop]) -> events.Stop | None:
    halted_at, patient_with = None, 0
    try:
        while not dispatcher.done:
            now = time.monotonic()
            if halted_at is None and (signals or audience.fault):
                halted_at = now
                dispatcher.request_stop(signals[0] if signals else "broken")
            if halted_at is not None and now - halted_at < _SAME_SIGNAL_WITHIN:
                patient_with = len(signals)
            elif halted_at is not None and (len(signals) > patient_with or now - halted_at > _STOPS_WITHIN):
                break
            dispatcher.step()
            audience.tick()
    finally:
        dispatcher.abandon()
    return dispatcher.stop if dispatcher.cut_short else None
