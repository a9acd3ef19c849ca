"""Owns a run's state: decides what starts when and where, and tells of it in events."""

import dataclasses
import heapq
import itertools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from matrixrun.cell.compile_ids import compile_ids
from matrixrun.cell.driver import driver_traits
from matrixrun.cluster.interface import (
    Cluster,
    ClusterEvent,
    ClusterWarning,
    GpusLeased,
    NodeJoined,
    NodeLost,
    NodeMessage,
)
from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell, Config, assign
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Facts
from matrixrun.core.settings import Settings
from matrixrun.node.launch import can_start_warm
from matrixrun.node.messages import GpuUsage, Phase, TaskRequest, TaskResult
from matrixrun.results.rule_status import active_workarounds, find_skip, rule_statuses
from matrixrun.results.run import Run
from matrixrun.runner.attempts import RunningAttempt, build_attempt
from matrixrun.runner.cluster_state import ClusterState
from matrixrun.runner.compile_order import compile_each_config_early
from matrixrun.runner.lifecycle import CellLifecycle
from matrixrun.runner.prefetch import Prefetcher, PrefetchTask
from matrixrun.runner.retries import MAX_DISPLACEMENTS, NODE_LOST, needs_gpu_alone, next_start
from matrixrun.scheduler.packer import Job, Packer, Placement

_TICK = 0.2
_LEASE_EVERY = 0.1
_NODE_STARTS_WITHIN = 30.0


class Dispatcher:
    """`jobs` has every unfinished cell. `emit` must fold each event into `run` before it returns."""

    def __init__(
        self,
        run: Run,
        cells: Mapping[str, Cell],
        settings: Settings,
        jobs: Mapping[str, Job],
        cluster: Cluster,
        folder: Path,
        emit: events.Listener,
        clock: Callable[[], float] = time.time,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        jobs = compile_each_config_early(jobs, cells)
        self._cells = cells
        self._run, self._jobs, self._cluster, self._folder = run, jobs, cluster, folder
        self._emit, self._clock, self._settings = emit, clock, settings
        self._packer = Packer(self._settings.cluster)
        self._fleet = ClusterState(self._packer, self._notice)
        self._preparations = Prefetcher()
        self._progress = CellLifecycle(run, cells, environ, folder, emit, self._queue_later)
        self._ids = itertools.count(1)
        self._waiting: dict[str, Job] = {}
        self._timers: list[tuple[float, str]] = []
        self._underway: dict[int, RunningAttempt] = {}
        self._running: dict[str, RunningAttempt] = {}
        self._preparing: dict[int, tuple[str, PrefetchTask, TaskRequest]] = {}
        self._active_at = self._leased_at = clock()
        self.stop: events.Stop | None = None
        for job in sorted(jobs.values(), key=lambda job: job.rank or 0):
            self._queue(job.key)

    @property
    def done(self) -> bool:
        return not self._progress.unfinished or (self.stop is not None and not self._underway)

    @property
    def cut_short(self) -> bool:
        return self._progress.unfinished > 0

    def request_stop(self, why: events.Stop) -> None:
        """End what runs, and start nothing more."""
        if self.stop in (None, "max_failures"):
            self.stop = why
            self._cluster.stop()

    def step(self) -> None:
        """Start what can start, then wait a moment for news."""
        now, settings = self._clock(), self._settings
        if settings.budget and now - self._run.began > settings.budget:
            self.request_stop("budget")
        # Cells that are running are left to end: their GPU time is spent, and their verdicts are news.
        if not self.stop and settings.max_failures and self._progress.red >= settings.max_failures:
            self.stop = "max_failures"
        if not self.stop:
            self._advance(now)
        if not self.done:
            wait = min(_TICK, max(self._timers[0][0] - now, 0)) if self._timers and not self.stop else _TICK
            for news in self._cluster.receive(wait):
                self._on_cluster_event(news)

    def abandon(self) -> None:
        """Stop waiting for the nodes. Their guards still clean up."""
        for id in list(self._underway):
            self._end(
                TaskResult(id=id, start=self._underway[id].start, end=self._clock(), ending="interrupted")
            )

    def _advance(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            self._queue(heapq.heappop(self._timers)[1])
        orders: dict[str, list[TaskRequest]] = {}
        for node, need in self._preparations.tasks_to_start(self._fleet.nodes):
            orders.setdefault(node, []).append(self._prepare(node, need))
        self._place(now, orders)
        if now - self._leased_at > _LEASE_EVERY:
            self._leased_at = now
            ready = {
                d: n for d, n in self._packer.waiting().items() if d.gpus and self._preparations.is_ready(d)
            }
            for news in self._cluster.lease(ready, self._fleet.taken):
                self._on_cluster_event(news)
            self._place(now, orders)
        for node, batch in orders.items():
            self._cluster.send(node, batch)
        if self._underway or self._preparing or self._timers:
            self._active_at = now
        elif now - self._active_at > self._lease_timeout():
            self._give_up_waiting(now)

    def _lease_timeout(self) -> float:
        limit = self._settings.cluster.lease_timeout
        return limit if self._fleet.nodes else max(limit, _NODE_STARTS_WITHIN)

    def _queue_later(self, key: str, delay: float) -> None:
        heapq.heappush(self._timers, (self._clock() + delay, key))

    def _queue(self, key: str) -> None:
        job, record = self._jobs[key], self._run.records[key]
        demand = job.demand
        if demand.gpu_memory and needs_gpu_alone(record.attempts):
            demand = dataclasses.replace(demand, gpu_memory=None, min_card=demand.gpu_memory)
        cell = self._cells[key]
        config = cell.config_with(
            active_workarounds(cell, rule_statuses(cell, Facts(), self._run.today), "unknown")
        )
        demand = dataclasses.replace(demand, needs=self._preparations.add_cell(key, config, demand))
        self._waiting[key] = Job(key, demand, job.estimate, job.rank)
        self._packer.add(self._waiting[key])

    def _unqueue(self, key: str) -> Job:
        self._packer.remove(key)
        self._preparations.forget(key)
        return self._waiting.pop(key)

    def _prepare(self, node: str, need: PrefetchTask) -> TaskRequest:
        id = next(self._ids)
        stem = f"preparations/{need.tag}-{int(self._run.began)}-{id}"
        order = TaskRequest(id=id, task=need.task, config=need.config, path_prefix=stem)
        # Two cells may fetch different files of one model.
        told = any((at, str(other)) == (node, str(need)) for at, other, _ in self._preparing.values())
        self._preparing[id] = (node, need, order)
        if not told and (need.task == "download" or need.config["environment"]["packages"]):
            self._emit(events.Noticed(time=self._clock(), text=f"{need} on {node}.", warning=False))
        return order

    def _place(self, now: float, orders: dict[str, list[TaskRequest]]) -> None:
        while placements := self._packer.start_ready_jobs(now):
            for placement in placements:
                if order := self._start(placement, now):
                    orders.setdefault(placement.node, []).append(order)

    def _start(self, placement: Placement, now: float) -> TaskRequest | None:
        key, node, gpus = placement
        job, record = self._unqueue(key), self._run.records[key]
        cell, number = self._cells[key], record.last_number + 1
        gpu = self._fleet.gpu(node, gpus[0]) if gpus else None
        facts = Facts(versions=self._preparations.versions(key, node), placed=True, gpu=gpu)
        rules = rule_statuses(cell, facts, self._run.today)
        if skip := find_skip(cell, rules):
            self._packer.release(key)
            self._progress.skip(skip)
            return None
        workarounds = active_workarounds(cell, rules)
        config = _with_budget(cell.config_with(workarounds), job.demand.gpu_memory)
        # A cell that was stored before `compile_cache` became a key of a cell has the run's setting.
        compile_cache = config.get("compile_cache", self._settings.compile_cache)
        start = next_start([a for a in record.attempts if a.round == self._progress.round(cell)], config)
        order = TaskRequest(
            id=next(self._ids),
            task="attempt",
            config=config,
            path_prefix=f"{cell.folder}/attempt-{number}",
            cell=key,
            number=number,
            gpus=gpus,
            gpu_budget=job.demand.gpu_memory,
            warm=can_start_warm(config) and not start.cold,
            compile_cache="rebuild" if start.empty_cache else compile_cache,
            compile_ids=compile_ids(cell.suite, CellConfig(config)),
        )
        underway = RunningAttempt(cell, order, node, now, self._progress.round(cell), facts, workarounds)
        self._underway[order.id] = self._running[key] = underway
        if job.demand.gpu_memory:
            for other in self._packer.neighbours(key):
                underway.shared_gpu = True
                if other in self._running:
                    self._running[other].shared_gpu = True
        self._emit(events.AttemptStarted(time=now, cell=key, number=number, node=node, gpus=gpus))
        return order

    def _on_cluster_event(self, news: ClusterEvent) -> None:
        match news:
            case NodeMessage(_, TaskResult() as ended) if ended.id in self._underway:
                self._end(ended)
            case NodeMessage(_, TaskResult() as ended) if ended.id in self._preparing:
                self._prepared(ended)
            case NodeMessage(_, Phase(id, name)) if id in self._underway:
                self._emit(
                    events.PhaseReached(time=self._clock(), cell=self._underway[id].cell.key, phase=name)
                )
            case NodeMessage(node, GpuUsage() as use):
                self._fleet.on_gpu_usage(node, use)
            case NodeJoined(node):
                self._fleet.join(node)
                self._preparations.node_changed(node.name)
                self._active_at = self._clock()
            case GpusLeased(node):
                self._fleet.lease(node)
            case NodeLost(name, why):
                self._lose(name, why)
            case ClusterWarning(text):
                self._notice(text)

    def _end(self, ended: TaskResult) -> None:
        underway = self._underway.pop(ended.id)
        key = underway.cell.key
        del self._running[key]
        self._packer.release(key)
        displaced = sum(attempt.ending == "displaced" for attempt in self._run.records[key].attempts)
        attempt = build_attempt(
            underway, ended, self._folder, Path(self._run.started.folder), displaced < MAX_DISPLACEMENTS
        )
        self._progress.conclude(underway.cell, attempt)

    def _prepared(self, ended: TaskResult) -> None:
        node, need, order = self._preparing.pop(ended.id)
        if ended.ending == "passed":
            self._preparations.succeeded(need, node, ended.versions)
            self._packer.add_node_tag(node, need.tag)
            if need.task == "environment":
                self._skip_by_version(list(need.cells), Facts(versions=ended.versions))
        elif not self.stop:
            stranded = self._preparations.failed(need, node, self._fleet.holds)
            if not stranded:
                self._notice(f"{need} on {node} failed, so other nodes take its cells: {ended.cause}")
            for key in stranded:
                self._unqueue(key)
                record = self._run.records[key]
                own = dataclasses.replace(order, number=record.last_number + 1)
                underway = RunningAttempt(
                    self._cells[key], own, node, ended.start, self._progress.round(self._cells[key]), Facts()
                )
                self._progress.conclude(
                    self._cells[key],
                    build_attempt(underway, ended, self._folder, Path(self._run.started.folder), False),
                )

    def _skip_by_version(self, keys: list[str], facts: Facts) -> None:
        """Before the downloads start, so that no model is fetched only to be skipped."""
        for cell in (self._cells[key] for key in keys):
            if cell.rules and (skip := find_skip(cell, rule_statuses(cell, facts, self._run.today))):
                self._unqueue(cell.key)
                self._progress.skip(skip)

    def _lose(self, name: str, why: str) -> None:
        halted = self.stop not in (None, "max_failures")
        if not halted:
            self._notice(f"Lost node {name}: {why}")
        self._fleet.remove_node(name)
        self._preparations.node_changed(name)
        self._preparing = {id: each for id, each in self._preparing.items() if each[0] != name}
        cause = None if halted else Cause(type=NODE_LOST, message=f"lost node {name}: {why}", kind="network")
        for id, underway in [(id, each) for id, each in self._underway.items() if each.node == name]:
            has_log = (self._folder / f"{underway.order.path_prefix}.log").exists()
            lost = TaskResult(
                id=id, start=underway.start, end=self._clock(), ending="error", cause=cause, has_log=has_log
            )
            self._end(dataclasses.replace(lost, ending="interrupted") if halted else lost)

    def _give_up_waiting(self, now: float) -> None:
        limit = self._settings.cluster.lease_timeout
        for key in list(self._waiting):
            obstacle = self._fleet.why_waiting(self._unqueue(key).demand)
            message = f"got no place within {limit:g} s (cluster.lease_timeout): {obstacle}"
            cell, number = self._cell(key), self._run.records[key].last_number + 1
            cause = Cause(type="LeaseTimeout", message=message, kind="resources")
            round = self._progress.round(cell)
            attempt = Attempt(number=number, start=now, end=now, ending="error", round=round, cause=cause)
            self._progress.conclude(cell, attempt, may_retry=False)

    def _cell(self, key: str) -> Cell:
        return self._cells[key]

    def _notice(self, text: str) -> None:
        self._emit(events.Noticed(time=self._clock(), text=text))


def _with_budget(config: Config, budget: int | None) -> Config:
    """An engine limits itself to what was booked for it, which `auto` or a retry may have changed."""
    stated = config["resources"]["gpu_memory"]
    if stated != budget and (driver_traits(config["driver"]).needs_model or stated == "auto"):
        return assign(config, "resources.gpu_memory", budget)
    return config
