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
from matrixrun.core.gates import ACCURACY
from matrixrun.core.masking import Masker
from matrixrun.core.pytest_result import causes_of
from matrixrun.core.rule import RuleResult
from matrixrun.core.secrets import find_secrets
from matrixrun.results.checks.comparison import StoredAnswers, compare_attempts, find_baseline_attempt
from matrixrun.results.rule_status import evaluate_rules, recorded_statuses
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import (
    failed_over_rounds,
    last_of_each_round,
    with_comparison,
    without_superseded,
)
from matrixrun.runner.further_rounds import FurtherRounds
from matrixrun.runner.retries import RUN_ALONE, RetryDecision, RetryPolicy, decide_after_comparison

logger = logging.getLogger(__name__)


class CellLifecycle:
    """Takes cells from their first attempt to their end, and counts those that are unfinished or red.

    A cell's next step depends only on the events so far, so a resumed run continues from any event.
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
        for key, record in run.records.items():
            for attempt in record.attempts:
                self._retries.record(key, attempt)
        self._rounds: dict[str, int] = {}  # The round of each cell's queued or running attempt.
        self._idle: set[str] = set()  # The cells that have no attempt to make.
        self._further_rounds = FurtherRounds(run, cells, folder)
        self._waiting_for_baseline: dict[str, list[str]] = {}  # By the baseline cell's key.
        self.unfinished = sum(not record.finished for record in run.records.values())
        self.red = 0

    def round(self, cell: Cell) -> int:
        return self._rounds.get(cell.key, 1)

    def has_attempt_due(self, key: str) -> bool:
        """Whether an attempt of the cell is queued, delayed, running or waiting to be recorded."""
        return key not in self._idle and not self._run.records[key].finished

    def attempts_in_round(self, cell: Cell) -> list[Attempt]:
        return _in_round(self._run.records[cell.key], self.round(cell))

    def masker(self, cell: Cell, workarounds: tuple[str, ...]) -> Masker:
        """Return a masker like the one with which the node masked an attempt's log and answers."""
        return Masker({**find_secrets(cell.config_with(workarounds)), **self._environment_secrets})

    def skip(self, skip: events.CellSkipped) -> None:
        self._emit(skip)
        self._on_cell_ended(skip.cell)

    def on_attempt_ended(self, cell: Cell, attempt: Attempt, *, may_retry: bool = True) -> None:
        if cell.rules:
            results = self._evaluate_rules(cell, attempt, attempt.cause)
            attempt = dataclasses.replace(attempt, rule_results=results)
        self._emit(events.AttemptEnded(cell=cell.key, attempt=attempt))
        self._retries.record(cell.key, self._run.records[cell.key].attempts[-1])
        if attempt.cause and not may_retry:
            self._emit_decision(cell, attempt, RetryDecision(False, "a retry would end the same way"))
        self.advance(cell.key)

    def advance(self, key: str) -> None:
        """Queue the cell's next attempt, or go on to judge it."""
        cell, record = self._cells[key], self._run.records[key]
        rounds = last_of_each_round(record.attempts)
        for attempt in rounds:
            if self._queue_retry(cell, attempt):
                return
        # A gate pools the rounds, so after its failure none that followed other cells may stand.
        if any(retry.again and number in record.comparisons for number, retry in record.retries.items()):
            for attempt in rounds:
                if attempt.follows_other_cells:
                    self._queue(key, attempt.round, 0)
                    return
        ended_early = any(attempt.ending in ("error", "skipped") for attempt in rounds)
        if len(rounds) < self._run.started.settings.repeat and not ended_early:
            self._queue(key, len(rounds) + 1, 0)
            return
        self._idle.add(key)
        if key in self._further_rounds:
            self._on_idle(key)
        else:
            self._judge(key)

    def _on_idle(self, key: str) -> None:
        rounds, measured = self._further_rounds.on_idle(key)
        for other, round in rounds.items():
            self._queue(other, round, 0)
        for other in measured:
            if not self._run.records[other].finished:
                self._judge(other)

    def _judge(self, key: str) -> None:
        """Compare each round that passed, and finish the cell unless it must wait or is retried."""
        cell, record = self._cells[key], self._run.records[key]
        for attempt in last_of_each_round(record.attempts):
            if attempt.ending != "passed" or not (cell.baseline or _has_gates(cell, attempt)):
                continue
            baseline = self._run.records.get(cell.baseline or "")
            if baseline and not baseline.finished:
                self._waiting_for_baseline.setdefault(baseline.cell.key, []).append(key)
                return
            if attempt.number not in record.comparisons:
                self._compare(cell, attempt, baseline)
            comparison = record.comparisons[attempt.number]
            if comparison.judged and self._queue_retry(cell, with_comparison(attempt, comparison)):
                return
        self._emit(events.CellFinished(cell=key))
        self._on_cell_ended(key)

    def _queue(self, key: str, round: int, delay: float) -> None:
        self._rounds[key] = round
        self._idle.discard(key)
        self._enqueue(key, delay)

    def _queue_retry(self, cell: Cell, attempt: Attempt) -> bool:
        """Queue another attempt in this one's round if one is due, and return whether it is."""
        if attempt.ending == "interrupted":
            self._queue(cell.key, attempt.round, 0)
            return True
        if attempt.cause is None:
            return False
        record = self._run.records[cell.key]
        if attempt.number not in record.retries:
            self._emit_decision(cell, attempt, self._decide_retry(cell, attempt))
        decision = record.retries[attempt.number]
        if decision.again:
            self._queue(cell.key, attempt.round, decision.delay)
        return decision.again

    def _decide_retry(self, cell: Cell, attempt: Attempt) -> RetryDecision:
        record = self._run.records[cell.key]
        if failed_over_rounds(record.comparisons.get(attempt.number)) and any(
            other.follows_other_cells for other in last_of_each_round(record.attempts)
        ):
            return RUN_ALONE
        decide = decide_after_comparison if attempt.number in record.comparisons else self._retries.decide
        return decide(
            without_superseded([*_in_round(record, attempt.round)[:-1], attempt]),
            CellConfig(cell.config_with(attempt.workarounds)),
            recorded_statuses(cell, attempt, self._run.today),
        )

    def _emit_decision(self, cell: Cell, attempt: Attempt, decision: RetryDecision) -> None:
        logger.info("%s %s: %s", "Retrying" if decision.again else "Not retrying", cell.key, decision.reason)
        self._emit(events.RetryDecided(cell=cell.key, attempt=attempt.number, **vars(decision)))

    def _compare(self, cell: Cell, attempt: Attempt, baseline: CellRecord | None) -> None:
        """Record the gates' results, and the one cause that decides the verdict."""
        gates = self._further_rounds.evaluator(cell).evaluate(attempt)
        agreed = events.CellCompared(cell=cell.key, baseline=cell.baseline or "", attempt=attempt.number)
        outcomes = [
            *(dataclasses.replace(agreed, cause=cause) for cause in gates.regressions),
            *(dataclasses.replace(agreed, cause=cause, judged=False) for cause in gates.errors),
        ]
        if cell.baseline and (answers := self._compare_answers(cell, attempt, baseline)).cause:
            outcomes.append(answers)
        outcomes = [
            dataclasses.replace(outcome, rule_results=self._evaluate_rules(cell, attempt, outcome.cause))
            for outcome in outcomes or [agreed]
        ]
        # A rule that covers one of the failures must not hide another.
        deciding = min(outcomes, key=lambda outcome: _is_known_issue(cell, outcome))
        self._emit(dataclasses.replace(deciding, gates=tuple(gates.results)))

    def _compare_answers(
        self, cell: Cell, attempt: Attempt, baseline: CellRecord | None
    ) -> events.CellCompared:
        expected = None
        if baseline:
            other = find_baseline_attempt(baseline.attempts, attempt.round)
            other_cell = self._cells.get(baseline.cell.key, baseline.cell)
            expected = StoredAnswers(other, self.masker(other_cell, other.workarounds if other else ()))
        actual = StoredAnswers(attempt, self.masker(cell, attempt.workarounds))
        return compare_attempts(cell, actual, expected, self._folder, Path(self._run.started.folder))

    def _evaluate_rules(self, cell: Cell, attempt: Attempt, cause: Cause | None) -> tuple[RuleResult, ...]:
        """Evaluate the cell's rules on the real text of a cause, which the node found in a masked log."""
        errors = causes_of(attempt.tests)
        if cause:
            masker = self.masker(cell, attempt.workarounds)
            unmask = masker.unmask_text
            cause, *errors = (
                dataclasses.replace(
                    each,
                    type=unmask(each.type),
                    message=unmask(each.message),
                    code=each.code and unmask(each.code),
                )
                for each in (cause, *errors)
            )
            # An `error` may hold a placeholder copied from a report, or a secret in its URL encoding.
            # Either becomes the plain spelling, which is the one that the unmasked cause has.
            rules = [
                dataclasses.replace(rule, error=rule.error and unmask(masker.mask_text(unmask(rule.error))))
                for rule in cell.rules
            ]
            cell = dataclasses.replace(cell, rules=tuple(rules))
        return evaluate_rules(cell, attempt.facts, cause, self._run.today, errors)

    def _on_cell_ended(self, key: str) -> None:
        self.unfinished -= 1
        self.red += self._run.judgement(self._run.records[key]).red
        for waiting in self._waiting_for_baseline.pop(key, []):
            self._judge(waiting)
        if key in self._further_rounds:
            self._on_idle(key)


def _has_gates(cell: Cell, attempt: Attempt) -> bool:
    has_own = CellConfig(cell.config_with(attempt.workarounds)).gates
    return bool(has_own or (cell.gate_baseline and ACCURACY in attempt.metrics))


def _is_known_issue(cell: Cell, outcome: events.CellCompared) -> bool:
    expecting = {rule.name for rule in cell.rules if rule.action in ("xfail", "flaky")}
    matched = (result.rule for result in outcome.rule_results if result.matched and result.state == "active")
    return outcome.judged and not expecting.isdisjoint(matched)


def _in_round(record: CellRecord, round: int) -> list[Attempt]:
    return [attempt for attempt in record.attempts if attempt.round == round]
