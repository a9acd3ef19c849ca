"""Tracks what a node must have before a cell takes a GPU there: its environment, and then its downloads.

Once the environment is there, the node also checks that its engine takes the cell's arguments.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from matrixrun.cell.main import fetch_key
from matrixrun.cell.workload.rows import with_cwd
from matrixrun.core.cell import digest
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.core.roles import Role
from matrixrun.node.environments import environment_key
from matrixrun.node.messages import TaskRequest
from matrixrun.node.versions import import_variables
from matrixrun.scheduler.demand import Demand, fits_node

_Kind = Literal["environment", "arguments", "download"]
# A cell's variables with these prefixes decide where its files come from and where they are cached.
_DOWNLOAD_VARIABLES = ("HF_", "XDG_", "HOME")


@dataclass
class PrefetchTask:
    """One environment, one check of arguments or one download, and its state on each node."""

    tag: str
    kind: _Kind
    config: CellConfig
    environment: "PrefetchTask | None" = None  # The environment that the other kinds need.
    argument_names: tuple[str, ...] = ()
    # The demands of the roles that need it, by the key of their queued cell.
    cells: dict[str, tuple[Demand, ...]] = field(default_factory=dict)
    ready: dict[str, Mapping[str, str]] = field(default_factory=dict)  # Package versions by node.
    pending: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    nodes_lost: int = 0  # How often a node was lost while it ran this task.

    def __str__(self) -> str:
        if self.kind == "download":
            return f"Fetching {self.config.model.id}"
        if self.kind == "arguments":
            return f"Checking the arguments of {self.config.driver}"
        environment = self.config.environment
        named = {**environment.packages, **environment.overlay}
        packages = " ".join(f"{name}={version}" for name, version in named.items())
        return f"Preparing the environment {packages or environment.python or ''}".strip()


class RunningPrefetch(NamedTuple):
    node: str
    task: PrefetchTask
    request: TaskRequest


class Prefetcher:
    """Decides which environments and downloads to start on which nodes."""

    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd  # A driver may read a prompt file, to find the adapters that its rows name.
        self._tasks: dict[str, PrefetchTask] = {}  # By tag.
        self._tasks_by_cell: dict[str, list[PrefetchTask]] = {}  # The first role's environment first.
        self._changed = False

    def add_cell(
        self, key: str, roles: Sequence[Role], demand: Demand, argument_names: Sequence[tuple[str, ...]]
    ) -> Demand:
        """Return the demand with the tags that each role's nodes must have.

        `argument_names` has those to check for each role. Adding a cell again retries its failed tasks.
        """
        self.remove_cell(key)
        all_tasks, tagged = [], []
        for role, own, names in zip(roles, demand.roles, argument_names, strict=True):
            tasks = self._tasks_of(role.config, names)
            for task in tasks:
                self._changed |= key not in self._tasks_by_cell
                task.cells[key] = (*task.cells.get(key, ()), own)
                if len(task.ready) < own.nodes:
                    task.failed.clear()
                    self._changed = True
            all_tasks += tasks
            tagged.append(replace(own, needs=frozenset(task.tag for task in tasks)))
        self._tasks_by_cell[key] = all_tasks
        return Demand.of_roles(tagged)

    def _tasks_of(self, config: CellConfig, argument_names: tuple[str, ...]) -> list[PrefetchTask]:
        # Cells share an environment task only if they import the same packages, as it lists their versions.
        imports = digest([environment_key(config.raw), config.environment.paths, import_variables(config)])
        environment = self._register(PrefetchTask(f"environment-{imports}", "environment", config))
        tasks = [environment]
        if argument_names:
            tag = f"arguments-{digest([environment.tag, config.driver, argument_names])}"
            tasks.append(self._register(PrefetchTask(tag, "arguments", config, environment, argument_names)))
        if files := fetch_key(dict(with_cwd(config, self._cwd).raw)):
            variables = {
                name: value for name, value in config.env.items() if name.startswith(_DOWNLOAD_VARIABLES)
            }
            tag = f"download-{digest([environment.tag, files, variables])}"
            tasks.append(self._register(PrefetchTask(tag, "download", config, environment)))
        return tasks

    def remove_cell(self, key: str) -> None:
        """Start no more tasks for a cell that has left the queue."""
        for task in self._tasks_by_cell.get(key, ()):
            task.cells.pop(key, None)

    def versions(self, key: str, node: str) -> Mapping[str, str] | None:
        """Return the package versions of the first role's environment on this node, if it is ready."""
        return self._tasks_by_cell[key][0].ready.get(node)

    def is_ready(self, demand: Demand) -> bool:
        return all(self._tasks[tag].ready for role in demand.roles for tag in role.needs)

    def tasks_to_start(self, nodes: Mapping[str, Node]) -> Iterator[tuple[str, PrefetchTask]]:
        """Yield (node, task) for each node that lacks a task and could hold a cell that needs it."""
        if not self._changed:
            return
        self._changed = False
        for task in self._tasks.values():
            untried = nodes.keys() - task.ready.keys() - task.pending - task.failed
            demands = set(chain.from_iterable(task.cells.values())) if untried else set()
            for name in sorted(untried):
                can_start = task.environment is None or name in task.environment.ready
                if can_start and any(fits_node(nodes[name], demand) for demand in demands):
                    task.pending.add(name)
                    yield name, task

    def on_success(self, task: PrefetchTask, node: str, versions: Mapping[str, str]) -> None:
        task.pending.discard(node)
        task.ready[node] = versions
        self._changed = True

    def on_failure(self, task: PrefetchTask, node: str, nodes: Mapping[str, Node]) -> list[str]:
        """Record the failure, and return the cells for which too few other nodes are left."""
        task.pending.discard(node)
        task.failed.add(node)
        others = task.ready.keys() | task.pending
        return [
            key
            for key, demands in task.cells.items()
            if any(
                sum(fits_node(nodes[name], demand) for name in others) < demand.nodes for demand in demands
            )
        ]

    def reset_node(self, name: str) -> None:
        """Forget a node's environments and downloads when it joins or leaves."""
        self._changed = True
        for task in self._tasks.values():
            task.ready.pop(name, None)
            task.pending.discard(name)
            task.failed.discard(name)

    def _register(self, task: PrefetchTask) -> PrefetchTask:
        """Return the first task that had this tag."""
        return self._tasks.setdefault(task.tag, task)
