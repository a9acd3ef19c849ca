"""What a node must have before a cell may take a GPU there: its environment, and then its downloads."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from matrixrun.cell.main import fetch_key
from matrixrun.core.cell import Config, digest
from matrixrun.core.machine import Node
from matrixrun.node.environments import environment_key
from matrixrun.scheduler.demand import Demand, why_no_room


@dataclass
class PrefetchTask:
    """One environment or one download. `after` is the environment that a download is made in."""

    tag: str
    task: Literal["environment", "download"]
    config: Config
    after: "PrefetchTask | None" = None
    cells: dict[str, Demand] = field(default_factory=dict)
    ready: dict[str, Mapping[str, str]] = field(default_factory=dict)
    pending: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        if self.task == "download":
            return f"Fetching {self.config['model']['id']}"
        packages = " ".join(f"{name}={text}" for name, text in self.config["environment"]["packages"].items())
        return f"Preparing the environment {packages or self.config['environment']['python'] or ''}".strip()


class Prefetcher:
    def __init__(self) -> None:
        self._needs: dict[str, PrefetchTask] = {}
        self._of_cell: dict[str, tuple[PrefetchTask, ...]] = {}
        self._changed = False

    def add_cell(self, cell: str, config: Config, demand: Demand) -> frozenset[str]:
        """Returns the tags that a node must provide. Asked again for a cell, it retries what failed."""
        needs = [self._need(f"environment-{environment_key(config)}", "environment", config, None)]
        if key := fetch_key(dict(config)):
            # Where files come from and go to is the cell's own business, through its variables.
            hub = {
                name: value
                for name, value in config["env"].items()
                if name.startswith(("HF_", "XDG_", "HOME"))
            }
            needs.append(
                self._need(f"download-{digest([needs[0].tag, key, hub])}", "download", config, needs[0])
            )
        for need in needs:
            self._changed |= not need.ready or cell not in self._of_cell
            need.cells[cell] = demand
            if not need.ready:
                need.failed.clear()
        self._of_cell[cell] = tuple(needs)
        return frozenset(need.tag for need in needs)

    def forget(self, cell: str) -> None:
        """The cell waits no more, so nothing is fetched on its account."""
        for need in self._of_cell.get(cell, ()):
            need.cells.pop(cell, None)

    def versions(self, cell: str, node: str) -> Mapping[str, str] | None:
        return self._of_cell[cell][0].ready.get(node)

    def is_ready(self, demand: Demand) -> bool:
        return all(self._needs[tag].ready for tag in demand.needs)

    def tasks_to_start(self, nodes: Mapping[str, Node]) -> Iterator[tuple[str, PrefetchTask]]:
        """What to start now, and where: on each node that could hold a cell that needs it."""
        if not self._changed:
            return
        self._changed = False
        for need in self._needs.values():
            untried = nodes.keys() - need.ready.keys() - need.pending - need.failed
            demands = set(need.cells.values()) if untried else set()
            for name in sorted(untried):
                possible = need.after is None or name in need.after.ready
                if possible and any(why_no_room(demand, [nodes[name]]) is None for demand in demands):
                    need.pending.add(name)
                    yield name, need

    def succeeded(self, need: PrefetchTask, node: str, versions: Mapping[str, str]) -> None:
        need.pending.discard(node)
        need.ready[node] = versions
        self._changed = True

    def failed(self, need: PrefetchTask, node: str, holds: Callable[[Demand, str], bool]) -> list[str]:
        """Returns the cells that are now left with no node."""
        need.pending.discard(node)
        need.failed.add(node)
        others = need.ready.keys() | need.pending
        return [
            cell for cell, demand in need.cells.items() if not any(holds(demand, name) for name in others)
        ]

    def node_changed(self, name: str) -> None:
        """It joined or was lost. Either way it has nothing."""
        self._changed = True
        for need in self._needs.values():
            need.ready.pop(name, None)
            need.pending.discard(name)
            need.failed.discard(name)

    def _need(
        self, tag: str, task: Literal["environment", "download"], config: Config, after: PrefetchTask | None
    ) -> PrefetchTask:
        return self._needs.get(tag) or self._needs.setdefault(tag, PrefetchTask(tag, task, config, after))
