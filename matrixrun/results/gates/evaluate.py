"""Judges the metrics of a cell's passed attempts by its gates.

A fixed limit must hold in every round. Accuracy and timings are noisy, so their comparisons with the baseline
use all rounds together, and are recorded with the last one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median

from matrixrun.cell import score_file
from matrixrun.core.attempt import Attempt
from matrixrun.core.baseline import GateBaseline, GateResult, Measurement, WrongAnswer
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import spelling_hint
from matrixrun.core.gates import ACCURACY, Gate, Limit, format_metric, parse_gates
from matrixrun.core.plural import plural
from matrixrun.results.checks.evaluate import format_rows
from matrixrun.results.checks.quoting import MAX_QUOTED
from matrixrun.results.gates import timing
from matrixrun.results.gates.accuracy import PairedTest, paired_test
from matrixrun.results.verdict import last_of_each_round

_MAX_EXAMPLES = 20
_Measured = Attempt | Measurement


@dataclass
class GateOutcome:
    """The result of each gate of one attempt, and a cause for each that failed or could not be judged."""

    results: list[GateResult] = field(default_factory=list)
    regressions: list[Cause] = field(default_factory=list)
    errors: list[Cause] = field(default_factory=list)
    undecided: bool = False  # Whether another round should be measured first.


class _CannotJudge(Exception):
    def __init__(self, type: str, message: str) -> None:
        self.cause = Cause(type=type, message=message, kind="config")


class GateEvaluator:
    """Evaluates one cell's gates. `sibling` has the sibling's attempts, or None if it is not in the run."""

    def __init__(
        self, cell: Cell, attempts: Sequence[Attempt], sibling: Sequence[Attempt] | None, folder: Path
    ) -> None:
        self._cell, self._folder, self._sibling = cell, folder, sibling
        self._baseline = cell.gate_baseline or GateBaseline(source="")
        self._has_sibling = cell.sibling is not None
        # An attempt that was retried stays in, so that a lucky retry cannot outvote it.
        self._own = _passed(attempts)
        rounds = last_of_each_round(attempts)
        self._last = max(_passed(rounds), key=lambda attempt: attempt.round)
        self._has_failed_round = len(_passed(rounds)) < len(rounds)
        self._theirs: Sequence[_Measured] = self._baseline.measurements
        if self._has_sibling:
            # The sibling may have had further rounds for other cells, after this one was decided.
            passed = _passed(sibling or ())
            self._theirs = [attempt for attempt in passed if attempt.round <= self._last.round] or passed

    def evaluate(self, attempt: Attempt | None = None) -> GateOutcome:
        """Judge the last attempt of a round. The default is the last round that passed."""
        attempt, outcome = attempt or self._last, GateOutcome()
        gates = parse_gates(CellConfig(self._cell.config_with(attempt.workarounds)))
        is_unasked = ACCURACY in attempt.metrics and all(gate.metric != ACCURACY for gate in gates)
        if is_unasked and self._cell.gate_baseline:
            gates.insert(0, Gate(ACCURACY))
        for gate in gates:
            limits = tuple(limit.describe(gate.metric) for limit in gate.limits)
            result = GateResult(metric=gate.metric, state="passed", limits=limits)
            try:
                result = replace(result, value=_value(attempt, gate.metric, "the attempt"))
                result, problems = self._judge(gate, attempt, result, outcome)
            except _CannotJudge as error:
                outcome.errors.append(error.cause)
                result = replace(result, state="error", detail=error.cause.message)
            else:
                if problems:
                    message = "; ".join(problems)
                    outcome.regressions.append(Cause(type="Regression", message=message, kind="regression"))
                    result = replace(result, state="failed")
            outcome.results.append(result)
        return outcome

    def _judge(
        self, gate: Gate, attempt: Attempt, result: GateResult, outcome: GateOutcome
    ) -> tuple[GateResult, list[str]]:
        """Return the gate's result, and a sentence for each limit that it breaks."""
        value = attempt.metrics[gate.metric]
        problems: list[str] = []
        is_paired = gate.has_paired_test
        if not (self._theirs or self._has_sibling):
            if (gate.relative or self._cell.gate_baseline) and not self._baseline.is_self:
                result = replace(result, state="new")
        elif not (gate.relative or (is_paired and attempt.scores)):
            result = self._beside_baseline(result, is_paired)
        elif not ((is_paired and attempt.scores) or gate.is_timing):
            result, problems = self._compare_value(gate, attempt, result)
        elif attempt is not self._last or (gate.is_timing and self._has_failed_round):
            result = self._beside_baseline(result, is_paired=False)
        elif is_paired:
            result, problems = self._compare_rows(gate, result, outcome)
        else:
            result, problems = self._compare_timing(gate, result, outcome)
        broken = [limit for limit in gate.fixed if limit.is_passed_by(value)]
        if broken and not problems:
            result = replace(result, value=value, rounds=1)
        return result, [_describe_fixed(result, limit, value) for limit in broken] + problems

    def _beside_baseline(self, result: GateResult, is_paired: bool) -> GateResult:
        """Add the baseline's value only to show it, since no limit depends on it."""
        values = [other.metrics.get(result.metric, math.nan) for other in self._theirs]
        detail = "it has no scored rows, so only max_drop compares it with the baseline" if is_paired else ""
        is_known = values and all(map(math.isfinite, values))
        return replace(result, baseline=median(values) if is_known else None, detail=detail)

    def _compare_value(
        self, gate: Gate, attempt: Attempt, result: GateResult
    ) -> tuple[GateResult, list[str]]:
        value, baseline = attempt.metrics[gate.metric], median(self._baseline_values(gate.metric))
        if not (gate.metric == ACCURACY and attempt.scores):
            self._require_same_workload()
        result = replace(result, baseline=baseline)
        broken = [limit for limit in gate.relative if limit.is_passed_by(value, baseline)]
        problems = [self._describe_change(result, limit) for limit in broken]
        if gate.metric == ACCURACY and attempt.scores and any(other.scores for other in self._theirs):
            test = self._test_rows([attempt])
            if problems and test.turned_wrong:
                result = self._with_wrong_rows(result, test, attempt)
                problems.append(_describe_rows(result, test))
        return result, problems

    def _compare_rows(
        self, gate: Gate, result: GateResult, outcome: GateOutcome
    ) -> tuple[GateResult, list[str]]:
        baseline = fmean(self._baseline_values(ACCURACY))
        value = fmean(_value(attempt, ACCURACY, "the attempt") for attempt in self._own)
        test = self._test_rows(self._own)
        outcome.undecided |= test.undecided
        limits = (*result.limits, "paired test")
        result = replace(result, value=value, baseline=baseline, limits=limits, rounds=len(self._own))
        counts = (
            f"of {plural(test.rows, 'row')}, {len(test.turned_wrong):,} turned wrong"
            f" and {test.turned_right:,} right"
        )
        if test.failed:
            result = self._with_wrong_rows(replace(result, detail=counts), test, self._last)
            change = f"{_describe_values(result)} ({self._baseline.source})"
            return result, [
                f"{change}, a real drop by the paired test (p = {test.p:.2g})",
                _describe_rows(result, test),
            ]
        broken = [limit for limit in gate.relative if limit.is_passed_by(value, baseline)]
        problems = [self._describe_change(result, limit) for limit in broken]
        if test.smallest_drop > baseline:
            return replace(result, detail=f"{counts}; too few rows are right to see any drop"), problems
        detail = (
            f"{counts}; the smallest drop that it could have seen is {test.smallest_drop * 100:.1f} points"
        )
        return replace(result, detail=detail, smallest_drop=test.smallest_drop), problems

    def _test_rows(self, attempts: Sequence[Attempt]) -> PairedTest:
        own = [attempt.scores for attempt in attempts if attempt.scores]
        theirs = [other.scores for other in self._theirs if other.scores]
        if not theirs:
            raise self._incomparable("no scored rows")
        for scores in theirs:
            if difference := own[-1].differs_from(scores):
                raise self._incomparable(difference)
        if any(own[-1].differs_from(scores) for scores in own):
            raise _CannotJudge("RowsChanged", "the rows changed between the cell's attempts")
        return paired_test(own, theirs, self._baseline.false_alarm_rate)

    def _with_wrong_rows(self, result: GateResult, test: PairedTest, attempt: Attempt) -> GateResult:
        try:
            scored = score_file.read_rows(self._folder / (attempt.out or ""), test.turned_wrong)
        except (OSError, ValueError):
            return result  # The verdict does not depend on the rows' texts.
        rows = [scored[position] for position in test.turned_wrong if position in scored]
        examples = [
            WrongAnswer(
                row=row.row, prompt=_end(row.prompt), expected=_end(row.expected), answer=_end(row.answer)
            )
            for row in [row for row in rows if not row.right][:_MAX_EXAMPLES]
        ]
        return replace(result, turned_wrong=tuple(sorted(row.row for row in rows)), examples=tuple(examples))

    def _compare_timing(
        self, gate: Gate, result: GateResult, outcome: GateOutcome
    ) -> tuple[GateResult, list[str]]:
        theirs = self._baseline_values(gate.metric)
        own = [_value(attempt, gate.metric, "the attempt") for attempt in self._own]
        rate = self._baseline.false_alarm_rate
        if self._has_sibling:
            pairs = self._pairs(gate.metric, outcome)
            own, theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            tests = {limit: timing.against_sibling(limit, pairs, rate) for limit in gate.relative}
            detail = f"medians of {len(pairs)} pairs, taken in turns"
        else:
            self._require_same_hardware()
            self._require_same_workload()
            tests = {limit: timing.against_stored(limit, own, theirs, rate) for limit in gate.relative}
            detail = f"the median of {len(own)} rounds" if len(own) > 1 else ""
        outcome.undecided |= any(test.undecided for test in tests.values())
        result = replace(result, value=median(own), baseline=median(theirs), rounds=len(own), detail=detail)
        if undecided := [test for test in tests.values() if test.undecided]:
            doubt = "the rounds differ too much to tell whether it is really past the limit"
            state = "noisy" if any(test.past_limit for test in undecided) else result.state
            result = replace(result, state=state, detail="; ".join(filter(None, [detail, doubt])))
        return result, [self._describe_change(result, limit) for limit, test in tests.items() if test.failed]

    def _pairs(self, metric: str, outcome: GateOutcome) -> list[tuple[float, float]]:
        """Return both sides' values in each round that they spent on the same GPUs of the same node."""
        by_round = {attempt.round: attempt for attempt in _passed(self._sibling or ())}
        pairs = [
            (attempt.metrics[metric], other.metrics[metric])
            for attempt in last_of_each_round(self._own)
            if (other := by_round.get(attempt.round)) and other.node == attempt.node
            if set(attempt.gpus) <= set(other.gpus) or set(other.gpus) <= set(attempt.gpus)
        ]
        if len(pairs) < timing.MIN_ROUNDS:
            outcome.undecided = True
            raise _CannotJudge(
                "MissingBaseline",
                f"{metric} was measured in turn with the baseline {self._baseline.source} in"
                f" {plural(len(pairs), 'round')}, and needs {timing.MIN_ROUNDS}",
            )
        return pairs

    def _require_same_hardware(self) -> None:
        """Check what a stored baseline was measured on. A run of an earlier release did not record that."""
        own = self._last.hardware
        for other in self._theirs:
            if other.hardware and own and other.hardware != own:
                raise self._incomparable(f"other hardware ({other.hardware} against {own})")

    def _require_same_workload(self) -> None:
        """Check what a stored baseline was asked. A sibling's workload may differ on purpose."""
        own = self._last.workload
        if own and any(other.workload not in (None, own) for other in self._baseline.measurements):
            raise self._incomparable("other rows, sampling parameters or load")

    def _baseline_values(self, metric: str) -> list[float]:
        subject = f"the baseline {self._baseline.source}"
        if not self._theirs:
            has_run = any(attempt.ending != "skipped" for attempt in self._sibling or ())
            problem = "did not pass" if has_run else "did not run"
            raise _CannotJudge(
                "MissingBaseline", f"{subject} {'is not in this run' if self._sibling is None else problem}"
            )
        return [_value(other, metric, subject) for other in self._theirs]

    def _incomparable(self, difference: str) -> _CannotJudge:
        advice = "" if self._has_sibling else "; if that is intended, accept this run"
        return _CannotJudge(
            "IncomparableBaseline", f"the baseline {self._baseline.source} has {difference}{advice}"
        )

    def _describe_change(self, result: GateResult, limit: Limit) -> str:
        assert result.value is not None and result.baseline is not None
        change = abs(result.value - result.baseline)
        is_share = limit.is_share and result.baseline
        amount = f"{change / abs(result.baseline):.1%}" if is_share else format_metric(result.metric, change)
        return (
            f"{_describe_values(result)} ({self._baseline.source}), a {limit.name.removeprefix('max_')}"
            f" of {amount}, and the limit is {limit.describe(result.metric)}"
        )


def _passed(attempts: Sequence[Attempt]) -> list[Attempt]:
    return [attempt for attempt in attempts if attempt.ending == "passed"]


def _value(measured: _Measured, metric: str, subject: str) -> float:
    value = measured.metrics.get(metric)
    if value is None:
        hint = spelling_hint(metric, measured.metrics)
        raise _CannotJudge("MissingMetric", f"{subject} has no metric {metric}; {hint}")
    if not math.isfinite(value):
        raise _CannotJudge("MissingMetric", f"{subject} has {metric} = {value}, which is not finite")
    return value


def _describe_values(result: GateResult) -> str:
    assert result.value is not None and result.baseline is not None
    value, baseline = (format_metric(result.metric, number) for number in (result.value, result.baseline))
    return f"{result.metric} is {value} against the baseline's {baseline}"


def _describe_fixed(result: GateResult, limit: Limit, value: float) -> str:
    metric = result.metric
    text = f"{metric} is {format_metric(metric, value)}"
    if result.baseline is not None:
        text = _describe_values(replace(result, value=value))
    return f"{text}, and the limit is {limit.describe(metric)}"


def _describe_rows(result: GateResult, test: PairedTest) -> str:
    listed = f": {format_rows(result.turned_wrong)}" if result.turned_wrong else ""
    return f"{len(test.turned_wrong):,} of {plural(test.rows, 'row')} turned wrong{listed}"


def _end(text: str) -> str:
    """Keep the end of a long text, where a few-shot prompt has its question and an answer its result."""
    return text if len(text) <= MAX_QUOTED else f"...{text[-MAX_QUOTED:]}"
