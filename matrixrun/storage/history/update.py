"""Adds a run to a history, and keeps the history small."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig
from matrixrun.core.environment import Environment
from matrixrun.results.metrics import typical_metrics
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement, without_superseded
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.storage.history.records import CellHistory, History, PastOutcome, PastRuleOutcome

MAX_CELLS = 10_000
MAX_RULES = 2_000
MAX_OUTCOMES_PER_CELL = 20
MAX_OUTCOMES = 40_000
_MAX_CHARACTERS = 300
_GPU_STEP = 2**28
_GPU_MARGIN = 1.2
# An engine's CUDA context comes on top of the budget that it is given.
_CUDA_CONTEXT_BYTES = 2**30


def with_run(history: History, run: Run, run_name: str, fingerprints: Fingerprints | None = None) -> History:
    """Return the history with this run added, whose secrets must be masked. A resumed run replaces itself."""
    cells, fingerprints, time = dict(history.cells), fingerprints or Fingerprints(), run.started.time
    judged = [(record, run.judgement(record)) for record in run.records.values() if record.finished]
    # Red cells are added last, so that they win over other cells with the same config.
    for record, judgement in sorted(judged, key=lambda pair: pair[1].red):
        if judgement.verdict == "skipped" or not record.attempts:
            continue
        cell = record.cell
        key, past = fingerprints.compute(cell), fingerprints.find(cell, cells)
        others = [outcome for outcome in past.outcomes if outcome.time != time] if past else []
        outcome = _outcome(time, run_name, record, judgement, run.environment_of(record, judgement.attempt))
        cells[key] = CellHistory(
            suite=cell.suite,
            id=cell.id,
            axes=dict(cell.axes),
            outcomes=tuple(sorted([*others, outcome], key=lambda outcome: outcome.time)),
            gpu_budget=_gpu_budget(past.gpu_budget if past else None, record),
        )
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    for record, judgement in judged:
        for rule in judgement.rules:
            verdicts[f"{record.cell.suite}:{rule.name}"][judgement.verdict] += 1
    rules = dict(history.rules)
    for key, counts in verdicts.items():
        if key not in rules or rules[key].time <= time:
            rules[key] = PastRuleOutcome(time=time, run=run_name, verdicts=dict(counts))
    return _prune(cells, rules)


def _outcome(
    time: float, run_name: str, record: CellRecord, judgement: Judgement, environment: Environment | None
) -> PastOutcome:
    attempts = without_superseded(record.attempts)
    completed = [attempt for attempt in attempts if attempt.ending in ("passed", "failed", "timeout")]
    endings = {attempt.ending for attempt in without_superseded(record.compared_attempts)}
    passed = [attempt for attempt in completed if attempt.ending == "passed"]
    return PastOutcome(
        time=time,
        run=run_name,
        verdict=judgement.verdict,
        red=judgement.red,
        unsteady="passed" in endings and not endings.isdisjoint(("failed", "timeout")),
        seconds=round(median(attempt.seconds for attempt in passed or completed), 3) if completed else None,
        peak_memory=_peak(passed, "peak_memory"),
        peak_gpu_memory=_peak(passed, "peak_gpu_memory"),
        cause=judgement.cause and _shortened(judgement.cause),
        versions=dict((judgement.attempt or record.attempts[-1]).facts.versions or {}),
        environment=environment,
        metrics=typical_metrics(record.attempts),
    )


def _peak(attempts: Sequence[Attempt], metric: str) -> int | None:
    return int(max((attempt.metrics.get(metric, 0) for attempt in attempts), default=0)) or None


def _shortened(cause: Cause) -> Cause:
    code = cause.code and cause.code[:_MAX_CHARACTERS]
    return Cause(
        type=cause.type[:_MAX_CHARACTERS], message=cause.message[:_MAX_CHARACTERS], code=code, kind=cause.kind
    )


def _gpu_budget(budget: int | None, record: CellRecord) -> int | None:
    """Return the budget for `auto`. It never shrinks, since a peak may only reflect the budget it had."""
    if CellConfig(record.cell.config).resources.gpu_memory != "auto" or record.traits.fills_gpu_budget:
        return None
    peak = _peak([attempt for attempt in record.attempts if attempt.ending == "passed"], "peak_gpu_memory")
    ran_out = any(
        attempt.counts and attempt.cause and attempt.cause.kind == "oom" for attempt in record.attempts
    )
    if peak is None:
        return None if ran_out else budget
    if budget and not ran_out and peak <= budget + _CUDA_CONTEXT_BYTES:
        return budget
    return max(budget or 0, math.ceil(peak * _GPU_MARGIN / _GPU_STEP) * _GPU_STEP)


def _prune(cells: Mapping[str, CellHistory], rules: Mapping[str, PastRuleOutcome]) -> History:
    """Drop the cells and rules that ran least recently. With more cells, fewer runs of each are kept."""
    kept = sorted(cells.items(), key=lambda item: (item[1].outcomes[-1].time, item[1].outcomes[-1].red))
    kept = kept[-MAX_CELLS:]
    limit = min(MAX_OUTCOMES_PER_CELL, MAX_OUTCOMES // max(len(kept), 1))
    return History(
        cells={key: _trim(cell, limit) for key, cell in kept},
        rules=dict(sorted(rules.items(), key=lambda item: item[1].time)[-MAX_RULES:]),
    )


def _trim(cell: CellHistory, limit: int) -> CellHistory:
    """Keep the latest runs. A cell that stays red also keeps its first red run, and the one before it."""
    outcomes, streak_start = cell.outcomes, cell.red_streak_start
    if len(outcomes) <= limit:
        return cell
    pinned = (
        outcomes[max(streak_start - 1, 0) : streak_start + 1] if streak_start <= len(outcomes) - limit else ()
    )
    return dataclasses.replace(cell, outcomes=pinned + outcomes[len(pinned) - limit :])
