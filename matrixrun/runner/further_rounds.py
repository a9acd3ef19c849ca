"""Decides which cells are measured again before their gates are judged.

A sibling and the cells that name it form a group. When none of them has an attempt to make, those whose gates
are undecided get another round, together with their sibling. The decision depends only on the events so far.
"""

from collections.abc import Mapping
from pathlib import Path

from matrixrun.core.cell import Cell
from matrixrun.matrix.baselines import connected_groups
from matrixrun.results.gates.evaluate import GateEvaluator
from matrixrun.results.gates.timing import MAX_ROUNDS
from matrixrun.results.run import Run
from matrixrun.results.verdict import last_of_each_round, without_superseded


class FurtherRounds:
    """Holds each cell that has a baseline between its last attempt and its judgement."""

    def __init__(self, run: Run, cells: Mapping[str, Cell], folder: Path) -> None:
        self._run, self._cells, self._folder = run, cells, folder
        unfinished = [
            cell for key, cell in cells.items() if cell.gate_baseline and not run.records[key].finished
        ]
        siblings = {cell.key: [cell.sibling] if cell.sibling else [] for cell in unfinished}
        self._groups: dict[str, _Group] = {}  # By cell key. A group is removed once it is measured.
        for keys in connected_groups(siblings):
            self._groups |= dict.fromkeys(keys, _Group(keys))

    def __contains__(self, key: str) -> bool:
        return key in self._groups

    def on_idle(self, key: str) -> tuple[dict[str, int], list[str]]:
        """Note that a cell has no attempt to make. Return the rounds to queue, and the cells to judge now."""
        group, record = self._groups[key], self._run.records[key]
        group.busy.discard(key)
        has_passed = any(attempt.ending == "passed" for attempt in record.attempts)
        released = [] if has_passed and not record.finished else [self._release(key)]
        if group.busy:
            return {}, released
        rounds = self._next_rounds([member for member in group.members if self._all_rounds_passed(member)])
        group.busy.update(rounds)
        return rounds, released + ([] if rounds else [self._release(other) for other in list(group.members)])

    def evaluator(self, cell: Cell) -> GateEvaluator:
        sibling = self._run.records.get(cell.sibling or "")
        attempts = without_superseded(self._run.records[cell.key].attempts)
        theirs = without_superseded(sibling.attempts) if sibling else None
        return GateEvaluator(cell, attempts, theirs, self._folder)

    def _release(self, key: str) -> str:
        del self._groups.pop(key).members[key]
        return key

    def _all_rounds_passed(self, key: str) -> bool:
        rounds = last_of_each_round(self._run.records[key].attempts)
        return all(attempt.ending == "passed" for attempt in rounds)

    def _next_rounds(self, keys: list[str]) -> dict[str, int]:
        done = {key: len(last_of_each_round(self._run.records[key].attempts)) for key in keys}
        wanted: dict[str, int] = {}
        for cell in (self._cells[key] for key in keys):
            sides = [cell.key, *([cell.sibling] if cell.sibling else [])]
            if not all(side in done for side in sides):
                continue
            # The sibling is behind if the run was stopped between the two attempts of a pair.
            target = done[cell.key]
            if done[sides[-1]] >= target and target < MAX_ROUNDS:
                target += self.evaluator(cell).evaluate().undecided
            wanted |= {side: done[side] + 1 for side in sides if done[side] < target}
        earliest = min(wanted.values(), default=0)
        return {key: round for key, round in wanted.items() if round == earliest}


class _Group:
    def __init__(self, keys: list[str]) -> None:
        self.members = dict.fromkeys(keys)  # In the order of the matrix.
        self.busy = set(keys)  # Those that have an attempt to make, or have not been seen yet.
