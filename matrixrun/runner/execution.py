"""Runs a plan, from its first event to its reports."""

import time
from collections.abc import Iterable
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
from matrixrun.runner.event_bus import EventBus
from matrixrun.runner.planning import RunPlan, expand_for, make_plan
from matrixrun.runner.request import RunRequest
from matrixrun.runner.signals import caught_signals
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.storage.history.store import history_path, record_run
from matrixrun.storage.journal import Journal
from matrixrun.storage.run_folder import create_folder

_STOP_TIMEOUT_SECONDS = 60.0
# `make`, `timeout` and CI agents forward a signal that the whole process group has already received.
_DUPLICATE_SIGNAL_SECONDS = 1.0


@dataclass(frozen=True)
class FinishedRun:
    """A run that has ended, with its secrets masked, and the folder of its reports."""

    run: Run
    folder: Path


def run_request(request: RunRequest, stream: TextIO) -> FinishedRun:
    with ClusterSession(request.settings, request.cwd, request.conf_dirs) as session:
        plan = make_plan(*expand_for(request, session.nodes), request.history)
        return run_plan(plan, session, request.arguments, request.cwd, stream)


def run_plan(
    plan: RunPlan,
    session: ClusterSession,
    arguments: tuple[str, ...],
    cwd: Path,
    stream: TextIO,
    *,
    progress: bool = True,
) -> FinishedRun:
    """Start a new run of the plan, in a new folder. `progress` is whether to print the run's progress."""
    session.prepare(plan)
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
        notices = (events.Noticed(time=started.time, text=text, warning=False) for text in plan.notices)
        warnings = (
            events.Noticed(time=started.time, text=text) for text in (*session.warnings, *plan.warnings)
        )
        secrets = Secrets(arguments, plan.cells, session.environ)
        run = Run(secrets.mask_start(started))
        opening: list[events.Event] = [started, *planned, *notices, *warnings]
        return execute_plan(run, secrets, opening, plan, session, folder, stream, progress=progress)


def execute_plan(
    run: Run,
    secrets: Secrets,
    opening: Iterable[events.Event],
    plan: RunPlan,
    session: ClusterSession,
    folder: Path,
    stream: TextIO,
    *,
    progress: bool = True,
) -> FinishedRun:
    """Emit the opening events and run the plan's jobs. The reports are written even if the run fails."""
    cells = {cell.key: cell for cell in plan.cells}
    with (
        masked_logs(secrets.mask),
        caught_signals() as signals,
        Journal(folder) as journal,
        TerminalReporter(run, folder, stream, progress=progress) as terminal,
    ):
        bus = EventBus(run, secrets, journal, PeriodicWriter(run, folder), terminal)
        stop = None
        with bus.deferring_errors():
            for event in (*opening, *plan.skips.values()):
                bus.emit(event)
            if (jobs := plan.schedule.jobs) and not bus.error:
                with session.open(plan, folder, lambda: bool(signals)) as cluster:
                    dispatcher = Dispatcher(
                        run, cells, plan.settings, jobs, cluster, folder, bus.emit, environ=session.environ
                    )
                    stop = _dispatch(dispatcher, bus, signals)
        with bus.deferring_errors():
            if path := history_path(plan.settings, session.cwd):
                fingerprints = Fingerprints(session.environ, cells)
                if problem := record_run(path, run, secrets.mask(folder.name), fingerprints):
                    bus.emit(events.Noticed(time=time.time(), text=problem))
                else:
                    for event in trend_events(run, path):
                        bus.emit(event)
        stop = _external_stop(bus, signals) or stop
        bus.emit(events.RunEnded(time=time.time(), stop=stop, detail=_describe(bus.error)))
        with bus.deferring_errors():
            write_reports(run, folder, secrets)
        # A run whose reports could not be written must not end on "OK".
        if not bus.error or run.exit_code:
            terminal.show_summary()
    if bus.error and not signals:
        raise bus.error
    return FinishedRun(run, folder)


def _dispatch(dispatcher: Dispatcher, bus: EventBus, signals: list[events.Stop]) -> events.Stop | None:
    """Step until the dispatcher is done. After a stop, a second signal or a timeout ends the wait."""
    stopped_at, first_signals = None, 0
    try:
        while not dispatcher.done:
            now = time.monotonic()
            if stopped_at is None and (reason := _external_stop(bus, signals)):
                stopped_at = now
                dispatcher.request_stop(reason)
            if stopped_at is not None:
                if now - stopped_at < _DUPLICATE_SIGNAL_SECONDS:
                    first_signals = len(signals)
                elif len(signals) > first_signals or now - stopped_at > _STOP_TIMEOUT_SECONDS:
                    break
            dispatcher.step()
            bus.tick()
    finally:
        dispatcher.abandon()
    return dispatcher.stop if dispatcher.cut_short else None


def _external_stop(bus: EventBus, signals: list[events.Stop]) -> events.Stop | None:
    if signals:
        return signals[0]
    return "broken" if bus.error else None


def _describe(error: Exception | None) -> str:
    if error is None or isinstance(error, RunError):
        return str(error or "")
    return f"a fault in matrixrun itself: {type(error).__name__}: {error}"
