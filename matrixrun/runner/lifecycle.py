"""Takes each cell from one attempt to the next, and at last to its end."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.masking import Masker
from matrixrun.core.rule import RuleResult
from matrixrun.core.secrets import find_secrets
from matrixrun.results.checks.comparison import compare_cells
from matrixrun.results.rule_status import evaluate_rules, recorded_statuses
from matrixrun.results.run import CellRecord, Run
from matrixrun.runner.retries import RetryPolicy


class CellLifecycle:
    """`queue` takes a cell's key and the seconds that it has to wait."""

    def __init__(
        self,
        run: Run,
        cells: Mapping[str, Cell],
        environ: Mapping[str, str],
        folder: Path,
        emit: events.Listener,
        queue: Callable[[str, float], None],
    ) -> None:
        self._run, self._folder, self._emit, self._queue = run, folder, emit, queue
        self._cells, self._environment_secrets = cells, find_secrets(environ)
        self._retries = RetryPolicy()
        self._rounds = {key: each.attempts[-1].round for key, each in run.records.items() if each.attempts}
        self._awaiting: dict[str, list[CellRecord]] = {}
        self.unfinished = sum(not record.finished for record in run.records.values())
        self.red = 0

    def round(self, cell: Cell) -> int:
        return self._rounds.get(cell.key, 1)

    def skip(self, skip: events.CellSkipped) -> None:
        self._emit(skip)
        self._ended(self._run.records[skip.cell])

    def conclude(self, cell: Cell, attempt: Attempt, *, may_retry: bool = True) -> None:
        key, record = cell.key, self._run.records[cell.key]
        if cell.rules:
            attempt = dataclasses.replace(
                attempt, rule_results=self._evaluate_rules(cell, attempt, attempt.cause)
            )
        self._emit(events.AttemptEnded(cell=key, attempt=attempt))
        if attempt.ending == "interrupted":
            self._queue(key, 0)
            return
        if attempt.counts:
            self._retries.note(key, attempt)
        if attempt.cause and may_retry:
            of_round = [each for each in record.attempts if each.round == attempt.round]
            rules = recorded_statuses(cell, attempt, self._run.today)
            decision = self._retries.decide(of_round, cell.config_with(attempt.workarounds), rules)
            self._emit(events.RetryDecided(cell=key, **vars(decision)))
            if decision.again:
                self._queue(key, decision.delay)
                return
        if attempt.round < self._run.started.settings.repeat and attempt.ending not in ("error", "skipped"):
            self._rounds[key] = attempt.round + 1
            self._queue(key, 0)
        elif attempt.ending == "passed" and cell.baseline:
            self._compare(record, cell.baseline)
        else:
            self._finish(record)

    def _compare(self, record: CellRecord, key: str) -> None:
        baseline = self._run.records.get(key)
        if baseline and not baseline.finished:
            self._awaiting.setdefault(key, []).append(record)
        else:
            cell = self._cells[record.cell.key]
            comparison = compare_cells(
                dataclasses.replace(record, cell=cell), baseline, self._folder, Path(self._run.started.folder)
            )
            results = self._evaluate_rules(cell, record.attempts[-1], comparison.cause)
            self._emit(dataclasses.replace(comparison, rule_results=results))
            self._finish(record)

    def _evaluate_rules(self, cell: Cell, attempt: Attempt, cause: Cause | None) -> tuple[RuleResult, ...]:
        """Evaluate the cell's rules on the real text of a cause, which the node found in a masked log."""
        if cause:
            secrets = {**find_secrets(cell.config_with(attempt.workarounds)), **self._environment_secrets}
            unmask = Masker(secrets).unmask_text
            cause = dataclasses.replace(
                cause,
                type=unmask(cause.type),
                message=unmask(cause.message),
                code=cause.code and unmask(cause.code),
            )
            # A rule whose `error` was copied from a report has the placeholders too.
            rules = (
                dataclasses.replace(rule, error=rule.error and unmask(rule.error)) for rule in cell.rules
            )
            cell = dataclasses.replace(cell, rules=tuple(rules))
        return evaluate_rules(cell, attempt.facts, cause, self._run.today)

    def _finish(self, record: CellRecord) -> None:
        self._emit(events.CellFinished(cell=record.cell.key))
        self._ended(record)

    def _ended(self, record: CellRecord) -> None:
        self.unfinished -= 1
        self.red += self._run.judgement(record).red
        for sibling in self._awaiting.pop(record.cell.key, []):
            self._compare(sibling, record.cell.key)
