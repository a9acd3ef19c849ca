"""Decides which cell gets a shared engine after each workload, or that the engine stops."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.node.messages import TaskResult
from matrixrun.results.rule_status import active_workarounds, find_skip, rule_statuses
from matrixrun.results.run import Run
from matrixrun.runner.attempts import RunningAttempt
from matrixrun.runner.checking import PendingChecks
from matrixrun.runner.engine_groups import engine_id
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.turns import TurnTakingPacker


class Handover(NamedTuple):
    """An attempt that has passed its checks, and the key of the cell that gets its engine."""

    attempt: Attempt
    next_cell: str


class SharedEngines:
    """Holds the attempts whose engines are idle. Such an attempt is still running for the dispatcher.

    It ends when the next cell takes its engine, or else with a result from its node once the engine has
    stopped. No engine is therefore ever without an attempt.
    """

    def __init__(
        self,
        run: Run,
        cells: Mapping[str, Cell],
        jobs: Mapping[str, Job],
        packer: TurnTakingPacker,
        folder: Path,
    ) -> None:
        self._run, self._cells, self._jobs, self._packer = run, cells, jobs, packer
        self._cwd = Path(run.started.folder)
        self._checks = PendingChecks(folder, self._cwd)
        self._unwanted: list[RunningAttempt] = []  # No cell can follow them, so their checks can wait.

    def on_start(self, running: RunningAttempt, previous: RunningAttempt | None) -> None:
        """Ask in the attempt's request for its engine to be kept, and for that of `previous`, if any."""
        if self._may_share(running.cell.key):
            follows = previous.request.id if previous else None
            running.parts.leader.request = dataclasses.replace(
                running.request, keeps_engine=True, follows=follows
            )
            running.earlier_cells = (*previous.earlier_cells, previous.cell.key) if previous else ()

    def on_idle(self, running: RunningAttempt, result: TaskResult) -> None:
        """Begin to check the answers, since an engine that gave a wrong one gets no other cell."""
        if self._next_cell(running) is None:
            self._unwanted.append(running)
        else:
            self._checks.add(running, result)

    def take_decided(self) -> Iterator[tuple[RunningAttempt, Handover | None]]:
        """Yield idle attempts, each with its handover, or with None if its engine has to stop."""
        while self._unwanted:
            yield self._unwanted.pop(), None
        for running, attempt in self._checks.take_checked():
            key = self._next_cell(running) if attempt.ending == "passed" else None
            yield running, Handover(attempt, key) if key else None

    def _next_cell(self, running: RunningAttempt) -> str | None:
        # A gate or a comparison can fail a cell after it has passed its engine on.
        if any(map(self._has_failed, running.earlier_cells)):
            return None
        # An engine serves each cell once, so that rounds are independent of each other.
        served = {*running.earlier_cells, running.cell.key}
        return next(
            (
                key
                for key in self._packer.next_turns(running.cell.key)
                if key not in served and self._may_share(key) and self._needs_same_engine(key, running)
            ),
            None,
        )

    def _needs_same_engine(self, key: str, running: RunningAttempt) -> bool:
        cell, before = self._cells[key], running.cell
        if self._jobs[key].engine != self._jobs[before.key].engine:
            return False
        if not (cell.rules or before.rules):
            return True
        # The plan could not know which rules apply to this node's hardware and versions.
        statuses = rule_statuses(cell, running.facts, self._run.today)
        configs = (
            cell.config_with(active_workarounds(cell, statuses)),
            before.config_with(running.workarounds),
        )
        ids = {engine_id(CellConfig(config), self._cwd) for config in configs}
        return len(ids) == 1 and not find_skip(cell, statuses)

    def _may_share(self, key: str) -> bool:
        """Whether the cell's next attempt may share an engine. After any failure, a cell runs alone."""
        return self._jobs[key].engine is not None and not self._has_failed(key)

    def _has_failed(self, key: str) -> bool:
        record = self._run.records[key]
        return any(attempt.cause for attempt in record.attempts) or any(
            comparison.cause and comparison.judged for comparison in record.comparisons.values()
        )
