"""Decides what follows each attempt of a cell: a retry, another round, a comparison, or its verdict."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.masking import Masker
from matrixrun.core.rule import RuleResult
from matrixrun.core.secrets import find_secrets
from matrixrun.results.checks.comparison import compare_cells
from matrixrun.results.rule_status import evaluate_rules, recorded_statuses
from matrixrun.results.run import Run
from matrixrun.runner.retries import RetryPolicy

logger = logging.getLogger(__name__)


class CellLifecycle:
    """Takes cells from their first attempt to their end, and counts those that are unfinished or red.

    `cells` are unmasked. `enqueue` takes a cell's key and the seconds to wait before its next attempt.
    """

    def __init__(
        self,
        run: Run,
        cells: Mapping[str, Cell],
        environ: Mapping[str, str],
        folder: Path,
        emit: events.Listener,
        enqueue: Callable[[str, float], None],
    ) -> None:
        self._run, self._cells, self._folder, self._emit, self._enqueue = run, cells, folder, emit, enqueue
        self._environment_secrets = find_secrets(environ)
        self._retries = RetryPolicy()
        self._rounds = {
            key: record.attempts[-1].round for key, record in run.records.items() if record.attempts
        }
        self._waiting_for_baseline: dict[str, list[Cell]] = {}  # By the baseline cell's key.
        self.unfinished = sum(not record.finished for record in run.records.values())
        self.red = 0

    def round(self, cell: Cell) -> int:
        return self._rounds.get(cell.key, 1)

    def attempts_in_round(self, cell: Cell) -> list[Attempt]:
        current = self.round(cell)
        return [attempt for attempt in self._run.records[cell.key].attempts if attempt.round == current]

    def skip(self, skip: events.CellSkipped) -> None:
        self._emit(skip)
        self._on_cell_ended(skip.cell)

    def on_attempt_ended(self, cell: Cell, attempt: Attempt, *, may_retry: bool = True) -> None:
        key = cell.key
        if cell.rules:
            results = self._evaluate_rules(cell, attempt, attempt.cause)
            attempt = dataclasses.replace(attempt, rule_results=results)
        self._emit(events.AttemptEnded(cell=key, attempt=attempt))
        if attempt.ending == "interrupted":
            self._enqueue(key, 0)
            return
        if attempt.counts:
            self._retries.record(key, attempt)
        if attempt.cause and may_retry and self._retry(cell, attempt):
            return
        if attempt.round < self._run.started.settings.repeat and attempt.ending not in ("error", "skipped"):
            self._rounds[key] = attempt.round + 1
            self._enqueue(key, 0)
        elif attempt.ending == "passed" and cell.baseline:
            self._compare(cell, cell.baseline)
        else:
            self._finish(key)

    def _retry(self, cell: Cell, attempt: Attempt) -> bool:
        """Queue another attempt if the policy allows one, and return whether it does."""
        decision = self._retries.decide(
            [*self.attempts_in_round(cell)[:-1], attempt],  # The run holds a masked copy of `attempt`.
            CellConfig(cell.config_with(attempt.workarounds)),
            recorded_statuses(cell, attempt, self._run.today),
        )
        logger.info("%s %s: %s", "Retrying" if decision.again else "Not retrying", cell.key, decision.reason)
        self._emit(events.RetryDecided(cell=cell.key, **vars(decision)))
        if decision.again:
            self._enqueue(cell.key, decision.delay)
        return decision.again

    def _compare(self, cell: Cell, baseline_key: str) -> None:
        baseline = self._run.records.get(baseline_key)
        if baseline and not baseline.finished:
            self._waiting_for_baseline.setdefault(baseline_key, []).append(cell)
            return
        record = dataclasses.replace(self._run.records[cell.key], cell=cell)
        comparison = compare_cells(record, baseline, self._folder, Path(self._run.started.folder))
        results = self._evaluate_rules(cell, record.attempts[-1], comparison.cause)
        self._emit(dataclasses.replace(comparison, rule_results=results))
        self._finish(cell.key)

    def _evaluate_rules(self, cell: Cell, attempt: Attempt, cause: Cause | None) -> tuple[RuleResult, ...]:
        """Evaluate the cell's rules on the real text of a cause, which the node found in a masked log."""
        if cause:
            secrets = {**find_secrets(cell.config_with(attempt.workarounds)), **self._environment_secrets}
            unmask = Masker(secrets).unmask_text
            code = cause.code and unmask(cause.code)
            cause = dataclasses.replace(
                cause, type=unmask(cause.type), message=unmask(cause.message), code=code
            )
            # A rule whose `error` was copied from a report has the placeholders too.
            rules = [
                dataclasses.replace(rule, error=rule.error and unmask(rule.error)) for rule in cell.rules
            ]
            cell = dataclasses.replace(cell, rules=tuple(rules))
        return evaluate_rules(cell, attempt.facts, cause, self._run.today)

    def _finish(self, key: str) -> None:
        self._emit(events.CellFinished(cell=key))
        self._on_cell_ended(key)

    def _on_cell_ended(self, key: str) -> None:
        self.unfinished -= 1
        self.red += self._run.judgement(self._run.records[key]).red
        for cell in self._waiting_for_baseline.pop(key, []):
            self._compare(cell, key)
