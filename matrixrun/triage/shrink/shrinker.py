"""Reduces a failing cell one setting at a time, as long as it fails with the same cause."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell, digest
from matrixrun.core.plural import plural
from matrixrun.core.rule import Rule
from matrixrun.diagnose.signature import signature
from matrixrun.report.text import shorten
from matrixrun.results.run import Run
from matrixrun.results.verdict import Judgement
from matrixrun.triage.shrink.bug_report import ShrinkResult
from matrixrun.triage.shrink.reductions import CellReducer, Reduction

# These rules expect any failure, so that no trial is retried. A retry would add no information.
_EXPECT_ANY = tuple(
    Rule(name=name, issue="", link="", reason="a trial may fail", origin="shrink", strict=False, kind=kind)
    for name, kind in (("any_failure", None), ("any_hang", "hang"))
)


class _Stopped(Exception):
    """A run was interrupted. The reductions found before it are still valid."""


@dataclass
class Shrinker:
    """A greedy search for the smallest config that fails with `cause`."""

    reducers: Sequence[CellReducer]  # the cell's, then its baseline's if the failure is a mismatch
    cause: Cause
    run: Callable[[Sequence[Cell]], Run]
    log: Callable[[str], None]
    stopped: Run | None = None  # the run that was interrupted, if one was
    _results: dict[str, Judgement] = field(default_factory=dict)
    _visited: set[str] = field(default_factory=set)

    def shrink(self) -> ShrinkResult | None:
        """Return the smallest failing config, or None if the original failure does not reproduce."""
        applied: list[Reduction] = []
        try:
            self._run_trials(applied, [[]])
            while self._reproduces(applied) and (reductions := list(self._next_reductions(applied))):
                self._run_trials(applied, [[reduction] for reduction in reductions])
                kept = [reduction for reduction in reductions if self._reproduces([*applied, reduction])]
                # Reductions that keep the cause separately may lose it when combined.
                while len(kept) > 1 and not self._run_trials(applied, [kept]):
                    kept = kept[: len(kept) // 2]
                applied += kept
        except _Stopped:
            self.log("Stopped early.")
        if not self._reproduces(applied):
            return None
        cell, *baseline = self._cells(applied)
        return ShrinkResult(
            cell=cell,
            baseline=next(iter(baseline), None),
            failure=self._results[self._digest(applied)],
            trials=len(self._results),
            finished=self.stopped is None,
        )

    def _next_reductions(self, applied: list[Reduction]) -> Iterator[Reduction]:
        """Yield for each setting the largest reduction that is not yet known to lose the cause."""
        self._visited.add(self._digest(applied))
        for reductions in self.reducers[0].reductions_from(self._cells(applied)[0]).values():
            for reduction in reductions:
                candidate = [*applied, reduction]
                is_new = self._cells(candidate) and self._digest(candidate) not in self._visited
                if is_new and (self._digest(candidate) not in self._results or self._reproduces(candidate)):
                    yield reduction
                    break

    def _run_trials(self, applied: list[Reduction], candidates: Sequence[list[Reduction]]) -> bool:
        """Run the untried candidates in one run. Return whether every candidate reproduces the cause."""
        valid = {self._digest(applied + extra): extra for extra in candidates if self._cells(applied + extra)}
        new = {key: extra for key, extra in valid.items() if key not in self._results}
        if new:
            trials = {key: self._trial_cells(applied + extra, key) for key, extra in new.items()}
            self.log(f"Trying {plural(len(new), 'config')}:")
            run = self.run([cell for cells in trials.values() for cell in cells])
            for key, extra in new.items():
                self._results[key] = judgement = run.judgement(run.records[trials[key][0].key])
                outcome = "same cause" if self._reproduces(applied + extra) else _describe_outcome(judgement)
                self.log(f"  {' '.join(reduction.text for reduction in extra) or 'unchanged'}: {outcome}")
            if run.cut_short:
                self.stopped = run
                raise _Stopped
        return all(self._reproduces(applied + extra) for extra in candidates)

    def _reproduces(self, reductions: list[Reduction]) -> bool:
        result = self._results.get(self._digest(reductions))
        return bool(result and result.cause and signature(result.cause) == signature(self.cause))

    def _cells(self, reductions: list[Reduction]) -> list[Cell]:
        cells = [cell for reducer in self.reducers if (cell := reducer.apply(reductions))]
        return cells if len(cells) == len(self.reducers) else []

    def _digest(self, reductions: list[Reduction]) -> str:
        return digest([cell.config for cell in self._cells(reductions)])

    def _trial_cells(self, reductions: list[Reduction], key: str) -> list[Cell]:
        cell, *baseline = (
            replace(cell, id=f"{cell.id},trial={key[:8]}", rules=_EXPECT_ANY, baseline=None)
            for cell in self._cells(reductions)
        )
        return [replace(cell, baseline=baseline[0].key), *baseline] if baseline else [cell]


def _describe_outcome(judgement: Judgement) -> str:
    if judgement.verdict in ("xpassed", "flaky"):
        return "passes"
    if judgement.cause:
        return f"another failure: {shorten(' '.join(str(judgement.cause).split()), 120)}"
    return f"not tried: {judgement.reason}"
