"""Masks a run's events and delivers them to the run, the journal and the reporters."""

import contextlib
from collections.abc import Iterator

from matrixrun.core import events
from matrixrun.core.masking import Secrets
from matrixrun.report.terminal.reporter import TerminalReporter
from matrixrun.report.writer import PeriodicWriter
from matrixrun.results.run import Run
from matrixrun.storage.journal import Journal


class EventBus:
    """Delivers each event to every listener.

    The first error is kept in `error` and not raised, so that the run can stop and write its reports.
    """

    def __init__(
        self, run: Run, secrets: Secrets, journal: Journal, writer: PeriodicWriter, terminal: TerminalReporter
    ) -> None:
        self._secrets, self._writer, self._terminal = secrets, writer, terminal
        self._listeners: list[events.Listener] = [run.on_event, journal, writer, terminal]
        self.error: Exception | None = None

    def emit(self, event: events.Event) -> None:
        event = self._secrets.mask_event(event)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception as error:
                self.error = self.error or error

    def tick(self) -> None:
        with self.deferring_errors():
            self._terminal.tick()
            self._writer.tick()

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
