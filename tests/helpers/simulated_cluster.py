"""Runs the real dispatcher on a simulated cluster, whose clock jumps to the next event."""

import heapq
import itertools
from pathlib import Path

import builders

from matrixrun.cluster.interface import GpusLeased, NodeJoined, NodeMessage
from matrixrun.core import events
from matrixrun.core.config import CellConfig
from matrixrun.core.settings import Settings
from matrixrun.node.messages import TaskResult
from matrixrun.results.run import Run
from matrixrun.runner.dispatcher import Dispatcher
from matrixrun.scheduler.demand import compute_demand
from matrixrun.scheduler.job import Job


class SimulatedCluster:
    """Simulates tasks. `outcome(request, node)` returns a task's seconds and its `TaskResult` fields."""

    def __init__(self, nodes, outcome, has_cache=False):
        self.has_cache = has_cache
        self.now, self.requests = builders.START, []
        self._outcome, self._due, self._sequence = outcome, [], itertools.count()
        for node in nodes:
            self.later(0, NodeJoined(node))
            self.later(0, GpusLeased(node))

    def later(self, seconds, event):
        heapq.heappush(self._due, (self.now + seconds, next(self._sequence), event))

    def send(self, node, requests):
        for request in requests:
            self.requests.append(request)
            seconds, fields = self._outcome(request, node)
            defaults = {
                "ending": "passed",
                "warm": request.warm,
                "seeded": self.has_cache and request.compile_cache == "seeded",
            }
            ended = TaskResult(
                id=request.id, start=self.now, end=self.now + seconds, **{**defaults, **fields}
            )
            self.later(seconds, NodeMessage(node, ended))

    def receive(self, seconds):
        self.now = min(self.now + seconds, self._due[0][0]) if self._due else self.now + seconds
        due_events = []
        while self._due and self._due[0][0] <= self.now:
            due_events.append(heapq.heappop(self._due)[2])
        return due_events

    def lease(self, waiting, taken):
        return []

    def stop(self):
        pass


def dispatch(
    cells, nodes, cluster, jobs=None, listener=lambda event: None, folder=Path("/nowhere"), **settings
):
    """Runs all cells to their end, and returns the run."""
    settings = Settings(device="cuda", **settings)
    opening = builders.make_events(cells, ended=False, nodes=tuple(nodes), settings=settings)
    run = Run(opening[0])

    def emit(event):
        run.on_event(event)
        listener(event)

    for event in opening:
        emit(event)
    jobs = jobs or {
        cell.key: Job(cell.key, compute_demand(CellConfig(cell.config)), 1.0, n)
        for n, cell in enumerate(cells)
    }
    dispatcher = Dispatcher(
        run, {cell.key: cell for cell in cells}, settings, jobs, cluster, folder, emit, lambda: cluster.now
    )
    while not dispatcher.done:
        dispatcher.step()
    emit(events.RunEnded(time=cluster.now, stop=None))
    return run
