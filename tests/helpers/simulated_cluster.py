"""The real dispatcher on a cluster that only pretends, with a clock that jumps to whatever happens next."""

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
    """`outcome(order, node)` gives an order's seconds and the fields of its `TaskResult`."""

    def __init__(self, nodes, outcome, has_cache=False):
        self.has_cache = has_cache
        self.now, self.orders = builders.START, []
        self._outcome, self._due, self._turn = outcome, [], itertools.count()
        for node in nodes:
            self.later(0, NodeJoined(node))
            self.later(0, GpusLeased(node))

    def later(self, seconds, news):
        heapq.heappush(self._due, (self.now + seconds, next(self._turn), news))

    def send(self, node, orders):
        for order in orders:
            self.orders.append(order)
            seconds, fields = self._outcome(order, node)
            usual = {
                "ending": "passed",
                "warm": order.warm,
                "seeded": self.has_cache and order.compile_cache == "seeded",
            }
            ended = TaskResult(id=order.id, start=self.now, end=self.now + seconds, **{**usual, **fields})
            self.later(seconds, NodeMessage(node, ended))

    def receive(self, seconds):
        self.now = min(self.now + seconds, self._due[0][0]) if self._due else self.now + seconds
        news = []
        while self._due and self._due[0][0] <= self.now:
            news.append(heapq.heappop(self._due)[2])
        return news

    def lease(self, waiting, taken):
        return []

    def stop(self):
        pass


def dispatch(
    cells, nodes, cluster, jobs=None, listener=lambda event: None, folder=Path("/nowhere"), **settings
):
    """Runs all cells to their end, and returns the run."""
    settings = Settings(device="cuda", **settings)
    opening = builders.story(cells, ended=False, nodes=tuple(nodes), settings=settings)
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
