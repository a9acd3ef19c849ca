"""Passes a running engine from one attempt to the next, as the runner asks."""

import dataclasses
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from matrixrun.core.attempt import SharedEngine
from matrixrun.core.config import CellConfig
from matrixrun.core.secrets import find_secrets
from matrixrun.node.compile_cache import AttemptCache
from matrixrun.node.devices import host
from matrixrun.node.devices.gpu_monitor import GpuMonitor
from matrixrun.node.folders import make_accessible
from matrixrun.node.launch import Launcher
from matrixrun.node.messages import EngineIdle, NodeSetup, StopEngine, TaskRequest, TaskResult
from matrixrun.node.outbox import Outbox
from matrixrun.node.supervisor_messages import ProcessSpec


@dataclass
class _Engine:
    first: TaskRequest
    latest: TaskRequest
    position: int = 1  # The latest attempt's place among those on this engine, from 1.
    handed_over_at: float | None = None
    workload_done: bool = False  # Whether the latest attempt has given all its answers.
    unsent_logs: list[Path] = field(default_factory=list)  # Those of earlier attempts.

    @property
    def record(self) -> SharedEngine:
        return SharedEngine(cell=self.first.cell, attempt=self.first.number, position=self.position)


class SharedEngines:
    """The shared engines of one node. The thread of an engine's first attempt also runs those that follow.

    That thread calls `on_idle` after each workload, which waits until the runner's reply arrives through
    `deliver`. It calls `finish` once the engine's processes are gone.
    """

    def __init__(self, setup: NodeSetup, launcher: Launcher, gpu_monitor: GpuMonitor, outbox: Outbox) -> None:
        self._launcher, self._gpu_monitor, self._outbox = launcher, gpu_monitor, outbox
        # A node that writes straight to the run's folder has no files to send.
        self._outgoing_folder = None if setup.folder else Path(setup.work, "files")
        self._engines: dict[int, _Engine] = {}  # By the task id of the first attempt.
        self._changed = threading.Condition()
        self._replies: dict[int, TaskRequest | StopEngine | None] = {}  # By the id of each idle attempt.
        self._stopped = False

    def deliver(self, task_id: int | None, reply: TaskRequest | StopEngine) -> bool:
        """Give the runner's reply to an idle attempt. Return False if that attempt has ended since."""
        with self._changed:
            if task_id is None or task_id not in self._replies:
                return False
            self._replies[task_id] = reply
            self._changed.notify_all()
            return True

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def on_idle(
        self, first: TaskRequest, cache: AttemptCache, spec: ProcessSpec, result: TaskResult
    ) -> ProcessSpec | None:
        """Report that the attempt of `spec` has passed so far. Return the one that follows, if any."""
        engine = self._engines.setdefault(first.id, _Engine(first, first))
        engine.workload_done = True
        self._send_files(engine, spec.path_prefix)
        self._gpu_monitor.sample()
        result = dataclasses.replace(
            self._gpu_monitor.with_peak_and_overrun(result),
            has_log=True,
            has_out=True,
            processor=host.description(),
            seeded=cache.seeded,
            shared_engine=engine.record,
        )
        if not isinstance(request := self._ask_runner(result), TaskRequest):
            return None
        self._gpu_monitor.hand_over(result.id, request)
        engine.latest, engine.handed_over_at, engine.workload_done = request, time.time(), False
        engine.position += 1
        engine.unsent_logs.append(Path(f"{spec.path_prefix}.log"))
        return self._following_spec(spec, request)

    def finish(self, first: TaskRequest, result: TaskResult) -> tuple[TaskRequest, TaskResult]:
        """Return the last attempt that ran on this engine, and the result with its id and start time."""
        if not first.keeps_engine:
            return first, result
        engine = self._engines.pop(first.id, None) or _Engine(first, first)
        if self._outgoing_folder and engine.position > 1:
            self._outbox.move_files(
                self._outgoing_folder, [*engine.unsent_logs, Path(self._launcher.path_prefix(first))]
            )
        return engine.latest, dataclasses.replace(
            result,
            id=engine.latest.id,
            start=engine.handed_over_at or result.start,
            has_out=engine.workload_done,
            shared_engine=engine.record,
        )

    def _send_files(self, engine: _Engine, prefix: str) -> None:
        """Let the runner read the answers. The log is still open, so it is sent again once it is closed."""
        make_accessible(Path(prefix).parent)
        if root := self._outgoing_folder:
            self._outbox.move_files(root, [*engine.unsent_logs, Path(prefix)])
            self._outbox.copy_file(root, Path(f"{prefix}.log"))
            Path(prefix).mkdir()  # The engine may still write there.
        engine.unsent_logs.clear()

    def _ask_runner(self, result: TaskResult) -> TaskRequest | StopEngine | None:
        with self._changed:
            self._replies[result.id] = None
            self._outbox.put(EngineIdle(result))
            self._changed.wait_for(lambda: self._replies[result.id] or self._stopped)
            return self._replies.pop(result.id)

    def _following_spec(self, spec: ProcessSpec, request: TaskRequest) -> ProcessSpec:
        prefix = self._launcher.path_prefix(request)
        Path(prefix).mkdir(parents=True, exist_ok=True)
        return dataclasses.replace(
            spec,
            task_id=request.id,
            variables={"MATRIXRUN_ATTEMPT": str(request.number), "MATRIXRUN_OUT": prefix},
            path_prefix=prefix,
            raw_timeout=CellConfig(request.config).timeout.raw,
            secrets={**spec.secrets, **find_secrets(request.config)},
            config=request.config,
        )
