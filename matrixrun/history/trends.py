"""What only several runs can show: the cells that are flaky, and those that stay red."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from matrixrun.cause.cause import Cause
from matrixrun.history.records import CellHistory, History, Outcome


@dataclass(frozen=True, kw_only=True)
class Flaky:
    """`cause` is that of the last flaky run."""

    cell: CellHistory
    runs: int
    flaky_runs: int
    cause: Cause | None

    @property
    def rate(self) -> float:
        return self.flaky_runs / self.runs


@dataclass(frozen=True, kw_only=True)
class StayingRed:
    """`runs` counts the red ones that are remembered. `before` is the last that was not red, if one is known.

    `changed` holds each package's version before and since. `cause` is that of the last run.
    """

    cell: CellHistory
    runs: int
    since: Outcome
    before: Outcome | None
    changed: Mapping[str, tuple[str | None, str | None]]
    config_changed: bool
    cause: Cause | None


def flaky_cells(history: History, keys: Collection[str] | None = None) -> list[Flaky]:
    """Highest rate first. `keys` keeps to the cells with these keys."""
    found = []
    for *_, cell in _by_key(history, keys):
        # An error is no try at the cell, and says nothing of it.
        tried = [each for each in cell.outcomes if each.verdict != "error"]
        lapses = _lapses(tried)
        if flaky := [each for each in tried if each.unsteady or each.time in lapses]:
            found.append(Flaky(cell=cell, runs=len(tried), flaky_runs=len(flaky), cause=flaky[-1].cause))
    return sorted(found, key=lambda each: (-each.rate, -each.runs, each.cell.key))


def staying_red(history: History, keys: Collection[str] | None = None) -> list[StayingRed]:
    """The cells that were red in their last two runs or more, those that turned first first."""
    found = []
    for *earlier, cell in _by_key(history, keys):
        red = cell.outcomes[cell.red_from :]
        if len(red) < 2:
            continue
        before = cell.outcomes[cell.red_from - 1] if cell.red_from else _last_before(earlier, red[0])
        found.append(
            StayingRed(
                cell=cell,
                runs=len(red),
                since=red[0],
                before=before,
                changed=_changes(before.versions, red[0].versions) if before else {},
                config_changed=before is not None and not cell.red_from,
                cause=red[-1].cause,
            )
        )
    return sorted(found, key=lambda each: (each.since.time, each.cell.key))


def _by_key(history: History, keys: Collection[str] | None) -> list[list[CellHistory]]:
    """For each cell, the configs that it has had, the one that ran last at the end."""
    configs = defaultdict(list)
    for cell in sorted(history.cells.values(), key=lambda cell: cell.outcomes[-1].time):
        if keys is None or cell.key in keys:
            configs[cell.key].append(cell)
    return list(configs.values())


def _lapses(outcomes: Sequence[Outcome]) -> set[float]:
    """The times of red runs that went by with no change of versions. Once may be a fault and its fix."""
    streaks = [list(streak) for _, streak in itertools.groupby(outcomes, key=lambda each: each.red)]
    lapses = [
        streak
        for streak, after in itertools.pairwise(streaks)
        if streak[0].red and streak[-1].versions == after[0].versions
    ]
    return {each.time for streak in lapses for each in streak} if len(lapses) > 1 else set()


def _last_before(others: Sequence[CellHistory], since: Outcome) -> Outcome | None:
    earlier = (each for cell in others for each in cell.outcomes if each.time < since.time)
    last = max(earlier, key=lambda each: each.time, default=None)
    return None if last is None or last.red else last


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, tuple[str | None, str | None]]:
    """An attempt that never got its environment knows no versions, which is no change."""
    names = sorted({*old, *new}) if old and new else []
    return {name: (old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)}
