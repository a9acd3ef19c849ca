"""Reduces a failing cell, one setting at a time, for as long as the cause stays the same."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from matrixrun.audit.moves import Move, Variations
from matrixrun.audit.upstream import Shrunk
from matrixrun.cause.cause import Cause
from matrixrun.cause.grouping import signature
from matrixrun.core.cell import Cell, digest
from matrixrun.core.rule import Rule
from matrixrun.judge.run import Run
from matrixrun.judge.verdict import Judgement
from matrixrun.report.text import plural, shorten

# Under these no failure is retried: a second start of an engine would tell nothing new.
_EXPECT_ANY = tuple(
    Rule(name=name, issue="", link="", reason="a trial may fail", origin="shrink", strict=False, kind=kind)
    for name, kind in (("any_failure", None), ("any_hang", "hang"))
)


class _Stopped(Exception):
    """A run was cut short. What has been reached so far still holds."""


@dataclass
class Search:
    """`variations` are the cell's, and then its baseline's if the failure is a mismatch."""

    variations: Sequence[Variations]
    cause: Cause
    run: Callable[[Sequence[Cell]], Run]
    tell: Callable[[str], None]
    stopped: Run | None = None
    _results: dict[str, Judgement] = dataclasses.field(default_factory=dict)
    _visited: set[str] = dataclasses.field(default_factory=set)

    def smallest(self) -> Shrunk | None:
        """None if the cell itself does not fail as it did."""
        made: list[Move] = []
        try:
            self._try(made, [[]])
            while self._persists(made) and (moves := list(self._open_moves(made))):
                self._try(made, [[move] for move in moves])
                kept = [move for move in moves if self._persists([*made, move])]
                # Settings that can each go may not all go together.
                while len(kept) > 1 and not self._try(made, [kept]):
                    kept = kept[: len(kept) // 2]
                made += kept
        except _Stopped:
            self.tell("Stopped early.")
        if not self._persists(made):
            return None
        cell, *baseline = self._cells(made)
        return Shrunk(
            cell=cell,
            baseline=next(iter(baseline), None),
            failure=self._results[self._name(made)],
            trials=len(self._results),
            finished=self.stopped is None,
        )

    def _open_moves(self, made: list[Move]) -> Iterator[Move]:
        """For each setting, the furthest move that is not yet known to lose the cause."""
        self._visited.add(self._name(made))
        for moves in self.variations[0].moves_from(self._cells(made)[0]).values():
            for move in moves:
                then = [*made, move]
                is_new = self._cells(then) and self._name(then) not in self._visited
                if is_new and (self._name(then) not in self._results or self._persists(then)):
                    yield move
                    break

    def _try(self, made: list[Move], candidates: Sequence[list[Move]]) -> bool:
        """Runs those that are new, all at once. Returns whether the cause persists in every one."""
        whole = [([*made, *each], each) for each in candidates]
        new = {self._name(moves): (moves, own) for moves, own in whole if self._cells(moves)}
        new = {name: each for name, each in new.items() if name not in self._results}
        if new:
            trials = {name: self._as_trial(moves, name) for name, (moves, _) in new.items()}
            self.tell(f"Trying {plural(len(new), 'config')}:")
            run = self.run([cell for cells in trials.values() for cell in cells])
            for name, (moves, own) in new.items():
                self._results[name] = judgement = run.judgement(run.records[trials[name][0].key])
                outcome = "same cause" if self._persists(moves) else _outcome(judgement)
                self.tell(f"  {' '.join(move.text for move in own) or 'as it is'}: {outcome}")
            if run.cut_short:
                self.stopped = run
                raise _Stopped
        return all(self._persists(moves) for moves, _ in whole)

    def _persists(self, moves: list[Move]) -> bool:
        found = self._results.get(self._name(moves))
        return bool(found and found.cause and signature(found.cause) == signature(self.cause))

    def _cells(self, moves: list[Move]) -> list[Cell]:
        cells = [cell for each in self.variations if (cell := each.after(moves))]
        return cells if len(cells) == len(self.variations) else []

    def _name(self, moves: list[Move]) -> str:
        return digest([cell.config for cell in self._cells(moves)])

    def _as_trial(self, moves: list[Move], name: str) -> list[Cell]:
        cell, *baseline = (
            dataclasses.replace(each, id=f"{each.id},trial={name[:8]}", rules=_EXPECT_ANY, baseline=None)
            for each in self._cells(moves)
        )
        return [dataclasses.replace(cell, baseline=baseline[0].key), *baseline] if baseline else [cell]


def _outcome(judgement: Judgement) -> str:
    if judgement.verdict in ("xpassed", "flaky"):
        return "passes"
    if judgement.cause:
        return f"another failure: {shorten(' '.join(str(judgement.cause).split()), 120)}"
    return f"not tried: {judgement.reason}"
