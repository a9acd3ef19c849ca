"""Finds trends across runs: flaky cells, persistent failures and metrics."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from matrixrun.core.cause import Cause
from matrixrun.storage.history.records import CellHistory, History, PastOutcome


@dataclass(frozen=True, kw_only=True)
class FlakyCell:
    """A cell that was flaky in some of its recorded runs."""

    cell: CellHistory
    runs: int
    flaky_runs: int
    cause: Cause | None  # From the latest flaky run.

    @property
    def rate(self) -> float:
        return self.flaky_runs / self.runs


@dataclass(frozen=True, kw_only=True)
class PersistentFailure:
    """A cell that was red in at least its last two runs."""

    cell: CellHistory
    runs: int  # How many of the red runs are still recorded.
    since: PastOutcome  # The first red run.
    before: PastOutcome | None  # The last run that was not red, if known.
    version_changes: Mapping[str, tuple[str | None, str | None]]  # (old, new) by package.
    config_changed: bool
    cause: Cause | None  # From the latest run.


def flaky_cells(history: History, keys: Collection[str] | None = None) -> list[FlakyCell]:
    """Return the flaky cells, highest rate first. `keys` limits the search to those cells."""
    results = []
    for *_, cell in _configs_by_cell(history, keys):
        # An `error` means that matrixrun could not test the cell, so that run does not count.
        tried = [outcome for outcome in cell.outcomes if outcome.verdict != "error"]
        transient = _transient_failure_times(tried)
        if flakes := [outcome for outcome in tried if outcome.unsteady or outcome.time in transient]:
            cause = flakes[-1].cause
            results.append(FlakyCell(cell=cell, runs=len(tried), flaky_runs=len(flakes), cause=cause))
    return sorted(results, key=lambda flaky: (-flaky.rate, -flaky.runs, flaky.cell.key))


def persistent_failures(history: History, keys: Collection[str] | None = None) -> list[PersistentFailure]:
    """Return the persistent failures, oldest first. `keys` limits the search to those cells."""
    failures = []
    for *older_configs, cell in _configs_by_cell(history, keys):
        streak = cell.outcomes[cell.red_streak_start :]
        if len(streak) < 2:
            continue
        before = (
            cell.outcomes[cell.red_streak_start - 1]
            if cell.red_streak_start
            else _previous_non_red(older_configs, streak[0])
        )
        failures.append(
            PersistentFailure(
                cell=cell,
                runs=len(streak),
                since=streak[0],
                before=before,
                version_changes=version_changes(before.versions, streak[0].versions) if before else {},
                config_changed=before is not None and not cell.red_streak_start,
                cause=streak[-1].cause,
            )
        )
    return sorted(failures, key=lambda failure: (failure.since.time, failure.cell.key))


def last_passes(history: History, keys: Collection[str], now: float) -> dict[str, tuple[PastOutcome, bool]]:
    """Return each cell's last pass before the run of `now`, and whether that was with another config."""
    passes = {}
    for configs in _configs_by_cell(history, keys):
        found = [
            (outcome, all(other.time != now for other in cell.outcomes))
            for cell in configs
            for outcome in cell.outcomes
            if outcome.verdict in ("passed", "xpassed") and outcome.time < now
        ]
        if found:
            passes[configs[0].key] = max(found, key=lambda pair: pair[0].time)
    return passes


def measured_runs(history: History, keys: Collection[str]) -> dict[str, list[PastOutcome]]:
    """Return each cell's runs that have metrics, oldest first, also from before a change to its config."""
    runs = {}
    for configs in _configs_by_cell(history, keys):
        by_time = {outcome.time: outcome for cell in configs for outcome in cell.outcomes if outcome.metrics}
        runs[configs[0].key] = [by_time[time] for time in sorted(by_time)]
    return runs


def _configs_by_cell(history: History, keys: Collection[str] | None) -> list[list[CellHistory]]:
    """Group the histories by cell key. A cell has one for each config that it has had, the latest last."""
    configs = defaultdict(list)
    for cell in sorted(history.cells.values(), key=lambda cell: cell.outcomes[-1].time):
        if keys is None or cell.key in keys:
            configs[cell.key].append(cell)
    return list(configs.values())


def _transient_failure_times(outcomes: Sequence[PastOutcome]) -> set[float]:
    """Find red runs that recovered with no version change. A single recovery may be a fix, and is ignored."""
    streaks = [list(streak) for _, streak in itertools.groupby(outcomes, key=lambda outcome: outcome.red)]
    transient = [
        streak
        for streak, after in itertools.pairwise(streaks)
        if streak[0].red and streak[-1].versions == after[0].versions
    ]
    return {outcome.time for streak in transient for outcome in streak} if len(transient) > 1 else set()


def _previous_non_red(others: Sequence[CellHistory], since: PastOutcome) -> PastOutcome | None:
    earlier = (outcome for cell in others for outcome in cell.outcomes if outcome.time < since.time)
    last = max(earlier, key=lambda outcome: outcome.time, default=None)
    return None if last is None or last.red else last


def version_changes(
    old: Mapping[str, str], new: Mapping[str, str]
) -> dict[str, tuple[str | None, str | None]]:
    """Compare versions. An attempt whose environment failed recorded none, which is not a change."""
    names = sorted({*old, *new}) if old and new else []
    return {name: (old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)}
