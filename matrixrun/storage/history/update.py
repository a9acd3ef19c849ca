"""Adds a run to a history, and keeps the history small."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.storage.history.records import CellHistory, History, PastResult, PastRuleResult

MAX_CELLS = 10_000
MAX_RULES = 2_000
MAX_PER_CELL = 20
MAX_OUTCOMES = 40_000
_MAX_CHARACTERS = 300
_GPU_STEP = 2**28
_GPU_MARGIN = 1.2
# An engine's CUDA context comes on top of the budget that it is given.
_OVERSHOOT = 2**30


def with_run(history: History, run: Run, name: str, fingerprints: Fingerprints | None = None) -> History:
    """What the history holds of this run already is replaced, so a resumed run counts once."""
    cells, fingerprints, time = dict(history.cells), fingerprints or Fingerprints(), run.started.time
    judged = [(record, run.judgement(record)) for record in run.records.values() if record.finished]
    # Of cells with one config, a red one has the last word.
    for record, judgement in sorted(judged, key=lambda pair: pair[1].red):
        if judgement.verdict == "skipped" or not record.attempts:
            continue
        cell = record.cell
        key, known = fingerprints.of(cell), fingerprints.find(cell, cells)
        others = [each for each in known.outcomes if each.time != time] if known else []
        outcome = _outcome(time, name, record, judgement)
        cells[key] = CellHistory(
            suite=cell.suite,
            id=cell.id,
            axes=dict(cell.axes),
            outcomes=tuple(sorted([*others, outcome], key=lambda each: each.time)),
            gpu_budget=_gpu_budget(known.gpu_budget if known else None, record),
        )
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    for record, judgement in judged:
        for rule in judgement.rules:
            verdicts[f"{record.cell.suite}:{rule.name}"][judgement.verdict] += 1
    rules = dict(history.rules)
    for key, counts in verdicts.items():
        if key not in rules or rules[key].time <= time:
            rules[key] = PastRuleResult(time=time, run=name, verdicts=dict(counts))
    return _bounded(cells, rules)


def _outcome(time: float, name: str, record: CellRecord, judgement: Judgement) -> PastResult:
    tried = [each for each in record.attempts if each.ending in ("passed", "failed", "timeout")]
    passed = [each for each in tried if each.ending == "passed"]
    return PastResult(
        time=time,
        run=name,
        verdict=judgement.verdict,
        red=judgement.red,
        unsteady=0 < len(passed) < len(tried),
        seconds=round(median(each.seconds for each in passed or tried), 3) if tried else None,
        peak_memory=_peak(passed, "peak_memory"),
        peak_gpu_memory=_peak(passed, "peak_gpu_memory"),
        cause=judgement.cause and _brief(judgement.cause),
        versions=dict((judgement.attempt or record.attempts[-1]).facts.versions or {}),
    )


def _peak(attempts: Sequence[Attempt], metric: str) -> int | None:
    return int(max((each.metrics.get(metric, 0) for each in attempts), default=0)) or None


def _brief(cause: Cause) -> Cause:
    type, message, code = (
        text and text[:_MAX_CHARACTERS] for text in (cause.type, cause.message, cause.code)
    )
    return Cause(type=type or "", message=message or "", code=code, kind=cause.kind)


def _gpu_budget(budget: int | None, record: CellRecord) -> int | None:
    """Once measured it stands until it proves too small, since a cell may take what it is told it has."""
    config = record.cell.config
    if config["resources"]["gpu_memory"] != "auto" or record.traits.fills_gpu_budget:
        return None
    peak = _peak([each for each in record.attempts if each.ending == "passed"], "peak_gpu_memory")
    ran_out = any(each.counts and each.cause and each.cause.kind == "oom" for each in record.attempts)
    if peak is None:
        return None if ran_out else budget
    if budget and not ran_out and peak <= budget + _OVERSHOOT:
        return budget
    return max(budget or 0, math.ceil(peak * _GPU_MARGIN / _GPU_STEP) * _GPU_STEP)


def _bounded(cells: Mapping[str, CellHistory], rules: Mapping[str, PastRuleResult]) -> History:
    """What has not run for longest goes first. The more cells, the fewer runs of each."""
    kept = sorted(cells.items(), key=lambda item: (item[1].outcomes[-1].time, item[1].outcomes[-1].red))
    kept = kept[-MAX_CELLS:]
    most = min(MAX_PER_CELL, MAX_OUTCOMES // max(len(kept), 1))
    return History(
        cells={key: _trimmed(cell, most) for key, cell in kept},
        rules=dict(sorted(rules.items(), key=lambda item: item[1].time)[-MAX_RULES:]),
    )


def _trimmed(cell: CellHistory, most: int) -> CellHistory:
    """A cell that stays red keeps the run in which it turned, and the one before."""
    outcomes, turn = cell.outcomes, cell.red_streak_start
    if len(outcomes) <= most:
        return cell
    pinned = outcomes[max(turn - 1, 0) : turn + 1] if turn <= len(outcomes) - most else ()
    return dataclasses.replace(cell, outcomes=pinned + outcomes[len(pinned) - most :])
