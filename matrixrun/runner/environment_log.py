"""Records each environment of a run once, so that an attempt needs only its id."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from matrixrun.core import events
from matrixrun.core.cell import digest
from matrixrun.core.environment import WORKING_FOLDER, Checkout, Environment
from matrixrun.core.machine import Facts
from matrixrun.node.checkouts import read_checkout
from matrixrun.node.messages import TaskResult
from matrixrun.node.versions import without_aliases


class EnvironmentLog:
    """Turns the results of `environment` tasks into events, and remembers their ids."""

    def __init__(self, cwd: Path, emit: events.Listener) -> None:
        self._cwd, self._emit = cwd, emit
        # Each result is kept with its id, under the identity of its `versions`, which attempts are given.
        self._listed: dict[int, tuple[TaskResult, str]] = {}

    def add(self, result: TaskResult) -> None:
        checkouts = {**self._working_folder, **result.checkouts}
        environment = Environment(packages=without_aliases(result.versions), checkouts=checkouts)
        name = digest(dataclasses.asdict(environment))[:12]
        if all(name != other for _, other in self._listed.values()):
            self._emit(events.EnvironmentListed(id=name, environment=environment))
        self._listed[id(result.versions)] = result, name

    def id_of(self, facts: Facts) -> str | None:
        listed = self._listed.get(id(facts.versions))
        return listed[1] if listed else None

    @cached_property
    def _working_folder(self) -> Mapping[str, Checkout]:
        """The runner reads this commit, since a remote node gets the files without their repository."""
        found = read_checkout(self._cwd)
        return {WORKING_FOLDER: found} if found else {}
