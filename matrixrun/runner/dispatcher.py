"""The dispatcher, which decides what starts when and where, and emits the run's events."""

import dataclasses
import heapq
import itertools
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.roles import cell_roles
from matrixrun.cluster.interface import (
    Cluster,
    ClusterEvent,
    ClusterWarning,
    GpusLeased,
    NodeJoined,
    NodeLost,
    NodeMessage,
    NodeReleased,
    NodeUnresponsive,
)
from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Facts
from matrixrun.core.settings import Settings
from matrixrun.node.messages import EngineIdle, GpuUsage, Phase, StopEngine, TaskRequest, TaskResult
from matrixrun.node.part_messages import PartReady, PartSilence
from matrixrun.results.rule_status import active_workarounds, find_skip, rule_statuses
from matrixrun.results.run import Run
from matrixrun.runner.attempts import RunningAttempt, build_attempt
from matrixrun.runner.checking import PendingChecks
from matrixrun.runner.cluster_state import ClusterState
from matrixrun.runner.compile_order import compile_each_config_early
from matrixrun.runner.deadlines import Deadlines
from matrixrun.runner.engine_arguments import names_to_check
from matrixrun.runner.environment_log import EnvironmentLog
from matrixrun.runner.interruptions import EndedAttempts
from matrixrun.runner.lifecycle import CellLifecycle
from matrixrun.runner.part_requests import request_parts
from matrixrun.runner.part_results import combine_results
from matrixrun.runner.parts import Orders, RunningPart, RunningParts
from matrixrun.runner.prefetch import Prefetcher, PrefetchTask, RunningPrefetch
from matrixrun.runner.retries import MAX_DISPLACEMENTS, NODE_LOST, needs_gpu_alone
from matrixrun.runner.shared_engines import SharedEngines
from matrixrun.scheduler.job import Job, Placement
from matrixrun.scheduler.turns import TurnTakingPacker

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_LEASE_INTERVAL_SECONDS = 0.1
_NODE_STARTUP_SECONDS = 30.0
_MAX_NODES_LOST_TO_PREFETCH = 3


class Dispatcher:
    """Runs jobs on a cluster, one `step` at a time.

    `run` is masked, so configs and rules are read from `cells`, which are not. `jobs` has every unfinished
    cell. `emit` must apply each event to `run` before it returns.
    """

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
        self._run, self._cells, self._settings = run, cells, settings
        self._cluster, self._folder, self._emit, self._clock = cluster, folder, emit, clock
        self._jobs = compile_each_config_early(jobs, cells)
        self._lifecycle = CellLifecycle(run, cells, environ, folder, emit, self._enqueue_after)
        self._packer = TurnTakingPacker(settings.cluster, self._lifecycle.has_attempt_due)
        self._state = ClusterState(self._packer, settings.cluster, self._warn)
        self._cwd = Path(run.started.folder)
        self._prefetcher = Prefetcher(self._cwd)
        self._environments = EnvironmentLog(self._cwd, emit)
        self._task_ids = itertools.count(1)
        self._queued: dict[str, Job] = {}
        self._delayed: list[tuple[float, str]] = []  # A heap of (time, cell key).
        self._attempts: dict[int, RunningAttempt] = {}  # By the task id of each part that is running.
        self._attempts_by_cell: dict[str, RunningAttempt] = {}
        self._prefetches: dict[int, RunningPrefetch] = {}  # By task id.
        self._deadlines, self._ended = Deadlines(clock()), EndedAttempts()
        self._checks = PendingChecks(folder, self._cwd)
        self._engines = SharedEngines(run, cells, self._jobs, self._packer, folder)
        self._last_activity = self._last_lease = clock()
        self.stop: events.Stop | None = None
        for job in sorted(self._jobs.values(), key=lambda job: job.rank or 0):
            if run.records[job.key].attempts:
                self._lifecycle.advance(job.key)
            else:
                self._enqueue(job.key)

    @property
    def done(self) -> bool:
        return not self._lifecycle.unfinished or (
            self.stop is not None and not (self._attempts or self._checks or self._ended)
        )

    @property
    def cut_short(self) -> bool:
        return self._lifecycle.unfinished > 0

    @property
    def _cancelling(self) -> bool:
        """Whether running attempts are being stopped. At `max_failures` they are left to finish."""
        return self.stop not in (None, "max_failures")

    def request_stop(self, reason: events.Stop) -> None:
        """Stop the running attempts, and start no more."""
        if not self._cancelling:
            logger.info("Stopping the run: %s", reason)
            self.stop = reason
            self._deadlines.on_stop()
            self._cluster.stop()

    def step(self) -> None:
        """Start what can start, then wait briefly for cluster events and handle them."""
        now, settings = self._clock(), self._settings
        for result in self._deadlines.overdue(now):
            self._on_result(result)
        self._record_checked()
        self._record_ended(now)
        if settings.budget and now - self._run.last_start > settings.budget:
            self.request_stop("budget")
        # At `max_failures`, start no new cells. Let running ones finish: their results are still useful.
        if not self.stop and settings.max_failures and self._lifecycle.red >= settings.max_failures:
            self.stop = "max_failures"
        self._pass_engines_on(now)
        if not self.stop:
            self._start_tasks(now)
        if self.done:
            return
        timeout = _POLL_SECONDS
        if self._delayed and not self.stop:
            timeout = min(timeout, max(self._delayed[0][0] - now, 0))
        for event in self._cluster.receive(timeout):
            self._on_cluster_event(event)

    def abandon(self) -> None:
        """Record the running attempts as interrupted without waiting. The nodes still clean up."""
        for task_id, running in list(self._attempts.items()):
            result = TaskResult(id=task_id, start=running.start, end=self._clock(), ending="interrupted")
            self._on_attempt_result(result)
        self._record_checked()
        for running, result in self._checks.take_unchecked():
            interrupted = dataclasses.replace(result, ending="interrupted")
            self._record(running.cell, build_attempt(running, interrupted, self._folder, self._cwd))
        self._record_ended(math.inf, abandoned=True)

    def _record_ended(self, now: float, *, abandoned: bool = False) -> None:
        stop = self.stop if self._cancelling else "broken" if abandoned else None
        for cell, attempt in self._ended.take(now, stop):
            self._lifecycle.on_attempt_ended(cell, attempt)

    def _pass_engines_on(self, now: float) -> None:
        """Give each idle engine to the next cell, which ends the attempt that had it, or else stop it."""
        for running, handover in self._engines.take_decided():
            task_id, node = running.request.id, running.parts.leader.place.node
            if task_id not in self._attempts:
                continue
            if handover is None or self.stop:
                self._cluster.send(node, [StopEngine(task_id)])
                continue
            self._deadlines.remove(task_id)
            del self._attempts[task_id], self._attempts_by_cell[running.cell.key]
            self._record(running.cell, handover.attempt)
            (part,) = self._start_attempt(self._packer.start_turn(handover.next_cell), now, running)
            self._deadlines.add([part.request], now)
            self._cluster.send(node, [part.request])

    def _start_tasks(self, now: float) -> None:
        while self._delayed and self._delayed[0][0] <= now:
            self._enqueue(heapq.heappop(self._delayed)[1])
        requests: dict[str, list[TaskRequest]] = defaultdict(list)  # By node.
        for node, task in self._prefetcher.tasks_to_start(self._state.nodes):
            requests[node].append(self._start_prefetch(node, task))
        self._place_jobs(now, requests)
        if now - self._last_lease > _LEASE_INTERVAL_SECONDS:
            self._last_lease = now
            self._update_leases()
            self._place_jobs(now, requests)
        for node, batch in requests.items():
            self._deadlines.add(batch, now)
            self._cluster.send(node, batch)
        if self._attempts or self._prefetches or self._delayed or self._checks or self._ended:
            self._last_activity = now
        elif now - self._last_activity > self._lease_timeout():
            self._fail_queued_cells(now)

    def _update_leases(self) -> None:
        ready = {
            demand: count
            for demand, count in self._packer.waiting().items()
            # A cell that fits no present node must ask for one before anything can be prefetched for it.
            if self._prefetcher.is_ready(demand) or not self._state.has_room(demand)
        }
        for event in self._cluster.lease(ready, self._state.unavailable_gpus):
            self._on_cluster_event(event)

    def _lease_timeout(self) -> float:
        limit = self._settings.cluster.lease_timeout
        return limit if self._state.nodes else max(limit, _NODE_STARTUP_SECONDS)

    def _enqueue_after(self, key: str, delay: float) -> None:
        heapq.heappush(self._delayed, (self._clock() + delay, key))

    def _enqueue(self, key: str) -> None:
        job, cell = self._jobs[key], self._cells[key]
        demand = job.demand
        if needs_gpu_alone(self._run.records[key].attempts):
            alone = demand.with_whole_gpus()
            # Roles that share the only card cannot each have a whole one.
            demand = alone if not demand.other_roles or self._state.has_room(alone) else demand
        workarounds = active_workarounds(cell, rule_statuses(cell, Facts(), self._run.today), "unknown")
        roles = cell_roles(CellConfig(cell.config_with(workarounds)))
        tagged = self._prefetcher.add_cell(key, roles, demand, names_to_check(cell))
        self._queued[key] = dataclasses.replace(job, demand=tagged)
        self._packer.add(self._queued[key])

    def _dequeue(self, key: str) -> Job:
        self._packer.remove(key)
        self._prefetcher.remove_cell(key)
        return self._queued.pop(key)

    def _start_prefetch(self, node: str, task: PrefetchTask) -> TaskRequest:
        task_id = next(self._task_ids)
        prefix = f"preparations/{task.tag}-{int(self._run.last_start)}-{task_id}"
        request = TaskRequest(
            id=task_id,
            task=task.kind,
            config=task.config.raw,
            path_prefix=prefix,
            argument_names=task.argument_names,
        )
        logger.info("%s on %s (%s)", task, node, task.tag)
        # Two tasks may fetch different files of one model, and one notice is enough for both.
        announced = any(
            other.node == node and str(other.task) == str(task) for other in self._prefetches.values()
        )
        self._prefetches[task_id] = RunningPrefetch(node, task, request)
        if not announced and (task.kind == "download" or task.config.environment.packages):
            self._emit(events.Noticed(time=self._clock(), text=f"{task} on {node}.", warning=False))
        return request

    def _place_jobs(self, now: float, requests: dict[str, list[TaskRequest]]) -> None:
        while placements := self._packer.start_ready_jobs(now):
            for placement in placements:
                for part in self._start_attempt(placement, now):
                    requests[part.place.node].append(part.request)

    def _start_attempt(
        self, placement: Placement, now: float, previous: RunningAttempt | None = None
    ) -> list[RunningPart]:
        """Return the attempt's parts with the leading one first, or none if a rule skips the cell there.

        `previous` is the idle attempt whose engine it takes.
        """
        key = placement.key
        cell, demand = self._cells[key], self._dequeue(key).demand
        gpu = next((self._state.gpu(node, gpus[0]) for node, gpus in placement.places if gpus), None)
        facts = Facts(versions=self._prefetcher.versions(key, placement.node), placed=True, gpu=gpu)
        statuses = rule_statuses(cell, facts, self._run.today)
        if skip := find_skip(cell, statuses):
            self._packer.release(key)
            self._lifecycle.skip(skip)
            return []
        workarounds, number = active_workarounds(cell, statuses), self._next_number(key)
        parts = request_parts(
            cell,
            CellConfig(cell.config_with(workarounds)),
            demand,
            placement,
            number=number,
            earlier=self._lifecycle.attempts_in_round(cell),
            settings=self._settings,
            task_ids=self._task_ids,
            now=now,
        )
        running = RunningAttempt(cell, parts, now, self._lifecycle.round(cell), facts, workarounds)
        self._engines.on_start(running, previous)
        running.masker = self._lifecycle.masker(cell, workarounds)
        self._attempts_by_cell[key] = running
        self._attempts.update({part.request.id: running for part in parts.all})
        if any(role.gpu_memory for role in demand.roles):
            for neighbour in self._packer.neighbours(key):
                running.shared_gpu = True
                if neighbour in self._attempts_by_cell:
                    self._attempts_by_cell[neighbour].shared_gpu = True
        for part in parts.all:
            place, budget = part.place, part.request.gpu_budget
            logger.debug(
                "Placed %s (attempt %d) on %s, GPUs %s, budget %s",
                key,
                number,
                place.node,
                place.gpus,
                budget,
            )
        named = tuple(part.place for part in parts.named)
        self._emit(
            events.AttemptStarted(
                time=now,
                cell=key,
                number=number,
                node=placement.node,
                gpus=placement.gpus,
                parts=named,
                environment=self._environments.id_of(facts),
            )
        )
        # Under `debug`, the first task that is sent gets the keyboard.
        return sorted(parts.all, key=lambda part: part is not parts.leader)

    def _send_orders(self, orders: Orders) -> None:
        # The nodes of a run that is stopping interrupt every part by themselves.
        for node, order in () if self._cancelling else orders:
            self._cluster.send(node, [order])

    def _on_cluster_event(self, event: ClusterEvent) -> None:
        match event:
            case NodeMessage(_, TaskResult() as result):
                self._on_result(result)
            case NodeMessage(_, EngineIdle(result)) if result.id in self._attempts:
                self._engines.on_idle(self._attempts[result.id], result)
            case NodeMessage(_, Phase(task_id, phase)) if task_id in self._attempts:
                if (running := self._attempts[task_id]).request.id == task_id:
                    self._emit(events.PhaseReached(time=self._clock(), cell=running.cell.key, phase=phase))
            case NodeMessage(_, PartReady(task_id) as ready) if task_id in self._attempts:
                self._send_orders(self._attempts[task_id].parts.on_ready(ready, self._clock()))
            case NodeMessage(_, PartSilence(task_id) as silence) if task_id in self._attempts:
                self._send_orders(self._attempts[task_id].parts.on_silence(silence))
            case NodeMessage(node, GpuUsage() as usage):
                self._state.on_gpu_usage(node, usage)
            case NodeJoined(node):
                self._state.add_node(node)
                self._prefetcher.reset_node(node.name)
                self._last_activity = self._clock()
            case GpusLeased(node):
                self._state.set_leased_gpus(node)
            case NodeLost(name, reason):
                self._on_node_lost(name, reason)
            case NodeUnresponsive(name, seconds):
                for running in self._attempts_by_cell.values():
                    self._send_orders(running.parts.on_unresponsive(name, seconds))
            case NodeReleased(name):
                self._state.remove_node(name)
                self._prefetcher.reset_node(name)
            case ClusterWarning(text):
                self._warn(text)

    def _on_result(self, result: TaskResult) -> None:
        """Handle a task's result, unless the task was given up earlier."""
        if result.id in self._attempts:
            self._on_attempt_result(result)
        elif result.id in self._prefetches:
            self._on_prefetch_result(result)

    def _on_attempt_result(self, result: TaskResult) -> None:
        self._deadlines.remove(result.id)
        running = self._attempts.pop(result.id)
        self._send_orders(running.parts.on_result(result))
        if running.parts.running:
            return
        key, result = running.cell.key, combine_results(running.parts)
        del self._attempts_by_cell[key]
        self._packer.release(key)
        if result.ending == "passed" and driver_traits(running.request.config["driver"]).needs_model:
            self._checks.add(running, result)
            self._record_checked()
            return
        displacements = sum(attempt.ending == "displaced" for attempt in self._run.records[key].attempts)
        may_be_displaced = displacements < MAX_DISPLACEMENTS
        attempt = build_attempt(running, result, self._folder, self._cwd, may_be_displaced=may_be_displaced)
        self._record(running.cell, attempt)

    def _record_checked(self) -> None:
        for running, attempt in self._checks.take_checked():
            self._record(running.cell, attempt)

    def _record(self, cell: Cell, attempt: Attempt) -> None:
        if attempt.ending == "passed":
            self._lifecycle.on_attempt_ended(cell, attempt)
        else:
            self._ended.add(cell, attempt, self._clock())

    def _on_prefetch_result(self, result: TaskResult) -> None:
        self._deadlines.remove(result.id)
        node, task, request = self._prefetches.pop(result.id)
        logger.info("%s on %s: %s after %.1f s", task, node, result.ending, result.end - result.start)
        if result.ending == "passed":
            self._prefetcher.on_success(task, node, result.versions)
            self._packer.add_node_tag(node, task.tag)
            if task.kind == "environment":
                self._environments.add(result)
                self._skip_by_version(list(task.cells), Facts(versions=result.versions))
        elif not self.stop:
            unplaceable = self._prefetcher.on_failure(task, node, self._state.nodes)
            if not unplaceable:
                self._warn(f"{task} on {node} failed, so other nodes take its cells: {result.cause}")
            # The failure becomes an attempt of each cell that has no other node.
            for key in unplaceable:
                self._dequeue(key)
                cell, numbered = self._cells[key], dataclasses.replace(request, number=self._next_number(key))
                parts = RunningParts.of_task(numbered, node)
                running = RunningAttempt(cell, parts, result.start, self._lifecycle.round(cell), Facts())
                self._record(cell, build_attempt(running, result, self._folder, self._cwd))

    def _skip_by_version(self, keys: list[str], facts: Facts) -> None:
        """Apply skip rules once the versions are known, so that no model is fetched for a skipped cell."""
        for key in keys:
            cell = self._cells[key]
            if cell.rules and (skip := find_skip(cell, rule_statuses(cell, facts, self._run.today))):
                self._dequeue(key)
                self._lifecycle.skip(skip)

    def _on_node_lost(self, name: str, reason: str) -> None:
        cause = None
        if not self._cancelling:
            self._warn(f"Lost node {name}: {reason}")
            cause = Cause(type=NODE_LOST, message=f"lost node {name}: {reason}", kind="network")
        self._state.remove_node(name)
        for task_id, prefetch in list(self._prefetches.items()):
            if prefetch.node == name:
                self._on_prefetch_lost(task_id, cause)
        self._prefetcher.reset_node(name)
        for task_id, running in list(self._attempts.items()):
            if (part := running.parts[task_id]).place.node != name:
                continue
            result = TaskResult(
                id=task_id,
                start=running.start,
                end=self._clock(),
                ending="error" if cause else "interrupted",
                cause=cause,
                has_log=(self._folder / f"{part.request.path_prefix}.log").exists(),
            )
            self._on_attempt_result(result)

    def _on_prefetch_lost(self, task_id: int, cause: Cause | None) -> None:
        """Let a lost node's prefetch start again, unless it seems to be what kills the nodes."""
        task, now = self._prefetches[task_id].task, self._clock()
        task.nodes_lost += 1
        if task.nodes_lost >= _MAX_NODES_LOST_TO_PREFETCH:
            self._on_prefetch_result(TaskResult(id=task_id, start=now, end=now, ending="error", cause=cause))
        else:
            self._deadlines.remove(task_id)
            del self._prefetches[task_id]

    def _fail_queued_cells(self, now: float) -> None:
        """End every queued cell with an error, once nothing has run for `cluster.lease_timeout`."""
        limit = self._settings.cluster.lease_timeout
        for key in list(self._queued):
            cell, reason = self._cells[key], self._state.why_waiting(self._dequeue(key).demand)
            message = f"got no place within {limit:g} s (cluster.lease_timeout): {reason}"
            attempt = Attempt(
                number=self._next_number(key),
                start=now,
                end=now,
                ending="error",
                round=self._lifecycle.round(cell),
                cause=Cause(type="LeaseTimeout", message=message, kind="resources"),
            )
            self._lifecycle.on_attempt_ended(cell, attempt, may_retry=False)

    def _next_number(self, key: str) -> int:
        return self._run.records[key].last_number + 1

    def _warn(self, text: str) -> None:
        self._emit(events.Noticed(time=self._clock(), text=text))
