"""Reports what the history shows about a run's cells: flaky rates, persistent failures and metrics."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from matrixrun.core.events import Event, MetricHistoryFound, PastMetrics, TrendFound
from matrixrun.core.plural import plural
from matrixrun.diagnose.signature import signature
from matrixrun.report.changes import change_events
from matrixrun.report.describe import JudgedCells, display_name, judge_all
from matrixrun.report.text import printable, shorten
from matrixrun.results.failures.conditions import AxisIndex
from matrixrun.results.failures.rule_draft import draft_rule
from matrixrun.results.metrics import typical_metrics
from matrixrun.results.run import Run
from matrixrun.results.verdict import LEAK
from matrixrun.storage.history.records import History
from matrixrun.storage.history.store import load_history
from matrixrun.storage.history.trends import (
    FlakyCell,
    PersistentFailure,
    flaky_cells,
    measured_runs,
    persistent_failures,
)

_MAX_FLAKY, _MAX_GROUPS, _MAX_CELLS = 50, 10, 5
_MAX_METRIC_HISTORIES, _MAX_RUNS = 100, 20


def trend_events(run: Run, path: Path) -> list[Event]:
    """Return the trends of red, flaky and measured cells. As events, they also appear in rebuilt reports."""
    judged = judge_all(run)
    keys = {record.cell.key for record, judgement in judged if judgement.red or judgement.verdict == "flaky"}
    measured = _measured_cells(judged)
    if not (keys or measured):
        return []
    history = load_history(path)
    texts = {flaky.cell.key: _describe_flaky(flaky) for flaky in flaky_cells(history, keys) if flaky.runs > 1}
    texts |= {failure.cell.key: _describe_failure(failure) for failure in persistent_failures(history, keys)}
    trends = [TrendFound(cell=key, text=text) for key, text in texts.items()]
    return [
        *trends,
        *change_events(run, judged, history),
        *_metric_histories(history, measured, run.started.time),
    ]


def _measured_cells(judged: JudgedCells) -> set[str]:
    """Return the cells whose metrics are drawn over history. Red and gated cells are taken first."""
    measured = [(record, judgement) for record, judgement in judged if typical_metrics(record.attempts)]
    measured.sort(key=lambda cell: (not cell[1].red, not cell[1].gates))
    return {record.cell.key for record, _ in measured[:_MAX_METRIC_HISTORIES]}


def _metric_histories(history: History, keys: set[str], until: float) -> Iterator[MetricHistoryFound]:
    for key, outcomes in measured_runs(history, keys).items():
        runs = [
            PastMetrics(time=past.time, run=past.run, red=past.red, metrics=past.metrics)
            for past in outcomes
            if past.time <= until
        ]
        if len(runs) > 1:
            yield MetricHistoryFound(cell=key, runs=tuple(runs[-_MAX_RUNS:]))


def render_trends(run: Run, history: History) -> str:
    """Return the history section of `matrixrun report`, or "" if there is nothing to show."""
    sections = [
        history.problem,
        "\n".join(_flaky_lines(run, flaky_cells(history, run.records))),
        "\n".join(_failure_lines(run, persistent_failures(history, run.records))),
    ]
    return "\n\n".join(filter(None, sections))


def _flaky_lines(run: Run, cells: Sequence[FlakyCell]) -> Iterator[str]:
    if cells:
        yield f"Flaky, from history ({len(cells):,})"
    for flaky in cells[:_MAX_FLAKY]:
        yield _indented(f"{display_name(run, run.records[flaky.cell.key].cell)}: {_describe_flaky(flaky)}")
        if flaky.cause:
            yield _indented(f"  {flaky.cause}")
    yield from _more_line(len(cells) - _MAX_FLAKY)


def _failure_lines(run: Run, failures: Sequence[PersistentFailure]) -> Iterator[str]:
    if not failures:
        return
    groups: dict[tuple[str, str, str], list[PersistentFailure]] = {}
    for failure in failures:
        cause_key = signature(failure.cause) if failure.cause else ""
        groups.setdefault((failure.cell.suite, _describe_failure(failure), cause_key), []).append(failure)
    yield f"Staying red, from history ({len(failures):,})"
    for group in list(groups.values())[:_MAX_GROUPS]:
        for failure in group[:_MAX_CELLS]:
            yield _indented(display_name(run, run.records[failure.cell.key].cell))
        yield from _more_line(len(group) - _MAX_CELLS)
        yield _indented(f"  {_describe_failure(group[0])}")
        yield _indented(f"  {group[0].cause or group[0].cell.outcomes[-1].verdict}")
        if draft := _draft_group_rule(run, group):
            yield _indented("  If this is a known issue, add its link and paste this into the suite:")
            # The draft is not indented, so that it can be pasted as it is.
            yield draft
    yield from _more_line(sum(map(len, list(groups.values())[_MAX_GROUPS:])))


def _draft_group_rule(run: Run, group: Sequence[PersistentFailure]) -> str | None:
    """Draft a rule for only these cells. A small group is listed by all its axes, so no new cell matches."""
    first = group[0]
    if not first.cause or first.cause.type == LEAK or first.cell.outcomes[-1].verdict == "error":
        return None
    cells = [run.records[failure.cell.key].cell for failure in group]
    suite = [record.cell for record in run.records.values() if record.cell.suite == first.cell.suite]
    if len(cells) > _MAX_CELLS:
        index = AxisIndex(suite)
        when = index.find_condition(cells, index.to_bitset(suite) & ~index.to_bitset(cells)).when
    else:
        when = tuple(clause for cell in cells for clause in AxisIndex([cell]).find_condition([cell], 0).when)
    red_runs = [outcome for failure in group for outcome in failure.cell.outcomes[-failure.runs :]]
    return draft_rule(when, first.cause, strict=not any(outcome.unsteady for outcome in red_runs))


def _describe_flaky(flaky: FlakyCell) -> str:
    return f"flaky in {flaky.flaky_runs} of {plural(flaky.runs, 'run')} ({flaky.rate:.0%})"


def _describe_failure(failure: PersistentFailure) -> str:
    # The history keeps only the first and the latest runs of a long streak, so its length is unknown.
    text = f"red since run {failure.since.run} ({time.strftime('%Y-%m-%d', time.gmtime(failure.since.time))})"
    if failure.before is None:
        return f"{text}, and not known to have passed before"
    changes = ["its config"] * failure.config_changed
    for package, (old, new) in failure.version_changes.items():
        changes.append(f"{package} {old or 'absent'} -> {new or 'absent'}")
    if not changes:
        return f"{text}; its config and known package versions were those of run {failure.before.run}"
    return f"{text}; changed then: {', '.join(changes)}"


def _indented(text: str) -> str:
    return f"  {printable(shorten(text, 500))}"


def _more_line(count: int) -> list[str]:
    return [f"  ... and {count:,} more"] if count > 0 else []
