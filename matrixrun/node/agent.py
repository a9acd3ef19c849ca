"""Carries out the runner's orders on one node, each in a thread that waits for its supervisor."""

import contextlib
import dataclasses
import json
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from matrixrun.core.attempt import Leak, Slowdown
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config
from matrixrun.node import env_vars
from matrixrun.node.compile_cache import AttemptCache
from matrixrun.node.devices import host, nvidia
from matrixrun.node.devices.gpu_monitor import GpuMonitor
from matrixrun.node.environments import environment_key, interpreter
from matrixrun.node.fork_server_pool import ForkServerPool, ServerSpec
from matrixrun.node.launch import Launcher
from matrixrun.node.locks import claim_ports
from matrixrun.node.messages import Message, NodeSetup, Phase, TaskRequest, TaskResult
from matrixrun.node.outbox import Outbox
from matrixrun.node.process_spec import ProcessSpec, line_of

_DOWNLOADS_AT_ONCE = 2
_SAMPLE_EVERY = 0.25
_RUNNER_LOST_AFTER = 60.0
_IMPORTS_WITHIN = 600.0


class Agent:
    def __init__(self, setup: NodeSetup) -> None:
        env_vars.install_site(setup.work)
        self._setup = setup
        self._servers, self._launcher, self._outbox = ForkServerPool(setup), Launcher(setup), Outbox()
        self._cards = nvidia.find_gpus(nvidia.visible_ids(setup.environ)) or {}
        self._watch = GpuMonitor(self._cards, self._outbox.put)
        self._watch.sample()
        self._threads = ThreadPoolExecutor(1024)
        self._downloads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        self._pythons: dict[str, str] = {}
        self._probes: dict[str, TaskResult] = {}  # What the task `environment` found, by interpreter.
        self._caches: dict[int, AttemptCache] = {}  # Those of the running attempts, by order.
        self._connections: set[socket.socket] = set()
        self._stopped = False
        self._heard = time.monotonic()
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def accept(self, orders: Iterable[TaskRequest]) -> None:
        for order in orders:
            (self._downloads if order.task == "download" else self._threads).submit(self._carry_out, order)

    def collect(self, seconds: float) -> list[Message]:
        """Waits this long for something to say. Being asked is how the node knows that the runner lives."""
        self._heard = time.monotonic()
        return self._outbox.take(seconds)

    def stop(self) -> None:
        """End all that runs, and whatever is ordered later."""
        self._stopped = True
        self._end_tasks()

    def _end_tasks(self) -> None:
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def _keep_watch(self) -> None:
        while True:
            time.sleep(_SAMPLE_EVERY)
            self._watch.sample()
            # On the runner's own machine no network can fail, and Ctrl-Z is no reason to end cells.
            if self._setup.folder is None and time.monotonic() - self._heard > _RUNNER_LOST_AFTER:
                self._end_tasks()

    def _carry_out(self, order: TaskRequest) -> None:
        start, stem = time.time(), self._launcher.stem(order)
        out = Path(stem)
        try:
            out.mkdir(parents=True, exist_ok=True)
            self._watch.enter(order)
            if self._stopped:
                ended = TaskResult(id=order.id, start=start, end=start, ending="interrupted")
            else:
                ended = self._attempt(order) if order.task == "attempt" else self._prepare(order)
        except Exception as error:
            cause = Cause(
                type=type(error).__name__, message=f"could not be started: {error}", kind="resources"
            )
            ended = TaskResult(id=order.id, start=start, end=start, ending="error", cause=cause)
        ended = self._watch.leave(ended)
        with contextlib.suppress(OSError):
            out.rmdir()
        log, stacks = Path(f"{stem}.log"), Path(f"{stem}.stacks.txt")
        if order.task != "attempt" and ended.ending == "passed":
            log.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                out.parent.rmdir()
        found = {"has_log": log.exists(), "has_out": out.exists(), "has_stacks": stacks.exists()}
        if self._setup.folder is None:
            self._outbox.move_files(Path(self._setup.work, "files"), [log, stacks, out])
        self._outbox.put(dataclasses.replace(ended, end=time.time(), **found))  # type: ignore[arg-type]

    def _prepare(self, order: TaskRequest) -> TaskResult:
        launcher, config = self._launcher, order.config
        server = launcher.server(config, "", warm=False)
        if order.task == "download":
            python = self._python(config)
        else:
            python, build = interpreter(config["environment"], self._setup)
            self._pythons[environment_key(config)] = python
            Path(launcher.shared(python)).mkdir(exist_ok=True)
            built = build and self._supervise(order, server, launcher.task(order, python, {}, build))
            if built and built.ending != "passed":
                return built
        ended = self._supervise(order, server, launcher.task(order, python, {}))
        if order.task == "environment" and ended.ending == "passed":
            self._probes[python] = ended
        return ended

    def _attempt(self, order: TaskRequest) -> TaskResult:
        python = self._python(order.config)
        import_path = [*self._launcher.import_path(order.config), *self._probes[python].import_path]
        cache = AttemptCache(self._setup, order, import_path, self._platform(order, python))
        with claim_ports() as first_port:
            own = env_vars.port_variables(first_port) | env_vars.cache_variables(str(cache.folder))
            if self._cards and not {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"} & self._setup.environ.keys():
                own["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # The order of NVML, whose numbers these are.
            server = self._launcher.server(order.config, python, order.warm)
            cache.seed()
            self._caches[order.id] = cache
            try:
                ended = self._supervise(order, server, self._launcher.task(order, python, own))
            finally:
                del self._caches[order.id]
        return cache.finish(ended, list(self._caches.values()))

    def _platform(self, order: TaskRequest, python: str) -> str:
        """Describe the interpreter and the hardware that the attempt's code is compiled for."""
        cards = [self._cards[gpu].gpu for gpu in order.gpus if gpu in self._cards]
        gpus = sorted({f"{gpu.name} {gpu.capability}" for gpu in cards})
        return " ".join([self._probes[python].versions["python"], host.processor(), *gpus])

    def _python(self, config: Config) -> str:
        return self._pythons[environment_key(config)]

    def _supervise(self, order: TaskRequest, server: ServerSpec, task: ProcessSpec) -> TaskResult:
        start, slowdowns = time.time(), []
        problem = "the attempt's supervisor was killed"
        with self._servers.connect(server) as (connection, folder), contextlib.suppress(ConnectionError):
            for message in self._converse(connection, task, folder):
                if "supervisor" in message:
                    self._watch.follow(order, message["supervisor"])
                    if task.warm and message["cold_because"]:
                        reason, seconds = message["cold_because"], message["import_seconds"]
                        slowdowns.append(Slowdown(path="warm_start", reason=reason, seconds=seconds))
                elif "phase" in message:
                    self._outbox.put(Phase(order.id, message["phase"]))
                elif "broken" in message:
                    problem = message["broken"]
                else:
                    return _ended(order, message["ended"], slowdowns)
        if self._stopped:
            return TaskResult(id=order.id, start=start, end=start, ending="interrupted")
        cause = Cause(type="SupervisorLost", message=problem, kind="crash")
        return TaskResult(id=order.id, start=start, end=start, ending="error", cause=cause, warm=task.warm)

    def _converse(
        self, connection: socket.socket, task: ProcessSpec, folder: Path
    ) -> Iterator[dict[str, Any]]:
        if problem := self._await_server(connection, task, folder):
            yield {"broken": problem}
            return
        connection.sendall(line_of(vars(task)))
        self._connections.add(connection)
        try:
            if self._stopped:
                self._end_tasks()
            with connection.makefile("rb") as stream:
                yield from (json.loads(line) for line in stream if line.endswith(b"\n"))
        finally:
            self._connections.discard(connection)

    def _await_server(self, connection: socket.socket, task: ProcessSpec, folder: Path) -> str | None:
        """Wait for the server to finish its imports. Returns what went wrong, if it does not."""
        limit = (
            min(task.timeout["total"] or _IMPORTS_WITHIN, _IMPORTS_WITHIN) if task.warm else _IMPORTS_WITHIN
        )
        deadline = time.monotonic() + max(limit, 60)
        connection.settimeout(0.2)
        while not self._stopped and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                with contextlib.suppress(ConnectionError):
                    if connection.recv(1, socket.MSG_PEEK):
                        connection.settimeout(None)
                        return None
                said = (folder / "log").read_bytes()[-400:].decode(errors="replace").strip()
                return "the fork server ended" + (f", saying: {said}" if said else "")
        self._servers.retire(folder)
        return "the fork server did not finish its imports"


def _ended(order: TaskRequest, told: dict[str, Any], slowdowns: list[Slowdown]) -> TaskResult:
    told["cause"] = told["cause"] and Cause(**told["cause"])
    told["leaks"] = tuple(Leak(**leak) for leak in told["leaks"])
    told["notes"] = tuple(told["notes"])
    return TaskResult(id=order.id, end=told["start"], slowdowns=tuple(slowdowns), **told)
