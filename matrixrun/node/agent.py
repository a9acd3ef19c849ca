"""Runs the runner's tasks on one node, each in a thread that waits for its supervisor."""

import contextlib
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.drivers.vllm.argument_checks import find_unknown
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig
from matrixrun.node import env_vars
from matrixrun.node.checkouts import find_checkouts
from matrixrun.node.compile_cache import AttemptCache, open_store
from matrixrun.node.devices import host
from matrixrun.node.devices.gpu_monitor import GpuMonitor
from matrixrun.node.devices.vendors import scan_machine
from matrixrun.node.environments import environment_key, resolve_interpreter, source_folders
from matrixrun.node.folders import full_folder_cause, make_accessible
from matrixrun.node.fork_server_pool import ForkServerPool
from matrixrun.node.launch import Launcher
from matrixrun.node.locks import claim_ports
from matrixrun.node.messages import Message, NodeSetup, Request, StopEngine, TaskRequest, TaskResult
from matrixrun.node.outbox import Outbox
from matrixrun.node.part_messages import EndPart, StartPart
from matrixrun.node.parts import PartBarrier
from matrixrun.node.shared_engines import SharedEngines
from matrixrun.node.supervisor_client import SupervisorClient
from matrixrun.node.terminal_messages import TerminalInput
from matrixrun.node.versions import package_versions

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_DOWNLOADS = 2
_GPU_SAMPLE_INTERVAL = 0.25
_HEARTBEAT_TIMEOUT = 60.0


class Agent:
    """The runner's interface to a node: it accepts task requests, and queues messages about them."""

    def __init__(self, setup: NodeSetup) -> None:
        env_vars.install_site(setup.work)
        self._setup = setup
        self._launcher, self._outbox = Launcher(setup), Outbox()
        _, scan = scan_machine(setup.environ, setup.device)
        self._devices = scan.devices or {}
        self._gpu_monitor = GpuMonitor(scan, self._outbox.put)
        self._gpu_monitor.sample()
        self._supervisors = SupervisorClient(
            ForkServerPool(setup), on_started=self._gpu_monitor.set_supervisor, on_message=self._outbox.put
        )
        self._barrier = PartBarrier(setup, self._outbox.put, self._is_abandoned)
        self._engines = SharedEngines(setup, self._launcher, self._gpu_monitor, self._outbox)
        self._task_threads = ThreadPoolExecutor(1024)
        self._download_threads = ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS)
        self._arguments_lock = threading.Lock()
        self._interpreters: dict[str, str] = {}  # By environment key.
        self._environments: dict[str, TaskResult] = {}  # The results of `environment` tasks, by interpreter.
        self._store = open_store(setup.environ, setup.compile_cache_size)
        self._caches: dict[int, AttemptCache] = {}  # The caches of running attempts, by task id.
        self._last_heartbeat = time.monotonic()
        threading.Thread(target=self._monitor, daemon=True).start()

    def accept(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if isinstance(request, TerminalInput):
                self._supervisors.send_input(request)
            elif isinstance(request, StartPart | EndPart):
                self._barrier.accept(request)
            elif isinstance(request, StopEngine):
                self._engines.deliver(request.id, request)
            elif not self._engines.deliver(request.follows, request):
                threads = self._download_threads if request.task == "download" else self._task_threads
                threads.submit(self._answer, request)

    def collect(self, seconds: float) -> list[Message]:
        """Return pending messages, waiting up to `seconds`. Each call is also the runner's heartbeat."""
        self._last_heartbeat = time.monotonic()
        return self._outbox.take(seconds)

    def stop(self) -> None:
        """Interrupt the running tasks, and any that are requested later."""
        self._supervisors.stop()
        self._engines.stop()

    def _monitor(self) -> None:
        """Sample the GPUs, and interrupt the tasks of a runner that has been lost."""
        while True:
            time.sleep(_GPU_SAMPLE_INTERVAL)
            try:
                self._gpu_monitor.sample()
            except Exception:
                logger.debug("The GPUs could not be sampled", exc_info=True)
            if self._has_lost_runner():
                self._supervisors.interrupt_running()

    def _has_lost_runner(self) -> bool:
        # On the runner's own machine no network can fail, and Ctrl-Z is no reason to end cells.
        is_remote = self._setup.folder is None
        return is_remote and time.monotonic() - self._last_heartbeat > _HEARTBEAT_TIMEOUT

    def _is_abandoned(self) -> bool:
        return self._supervisors.stopped or self._has_lost_runner()

    def _answer(self, request: TaskRequest) -> None:
        """Run the task and queue its result. The runner waits for one, so any exception becomes a result."""
        start = time.time()
        try:
            if request.task == "arguments":
                result = self._check_arguments(request)
            else:
                request, result = self._engines.finish(request, self._run_task(request))
                result = self._collect_files(request, self._gpu_monitor.finish_task(result))
        except BaseException as error:
            result = self._error_result(request, start, "finished", error)
        self._outbox.put(dataclasses.replace(result, end=time.time()))

    def _error_result(
        self, request: TaskRequest, start: float, step: str, error: BaseException
    ) -> TaskResult:
        logger.info("Task %d could not be %s", request.id, step, exc_info=error)
        cause = Cause(type=type(error).__name__, message=f"could not be {step}: {error}", kind="resources")
        cause = full_folder_cause(self._setup.work) or cause
        return TaskResult(id=request.id, start=start, end=start, ending="error", cause=cause)

    def _run_task(self, request: TaskRequest) -> TaskResult:
        start = time.time()
        try:
            Path(self._launcher.path_prefix(request)).mkdir(parents=True, exist_ok=True)
            self._gpu_monitor.start_task(request)
            if self._supervisors.stopped:
                result = TaskResult(id=request.id, start=start, end=start, ending="interrupted")
            elif request.task == "attempt":
                result = self._run_attempt(request)
            else:
                result = self._run_prefetch(request)
        except Exception as error:
            result = self._error_result(request, start, "started", error)
        return result

    def _collect_files(self, request: TaskRequest, result: TaskResult) -> TaskResult:
        """Delete the files that are not worth keeping, queue the others, and list them in the result."""
        prefix = self._launcher.path_prefix(request)
        out, log, stacks = Path(prefix), Path(f"{prefix}.log"), Path(f"{prefix}.stacks.txt")
        if request.task == "attempt":
            make_accessible(out.parent)
        with contextlib.suppress(OSError):
            out.rmdir()
        if request.task != "attempt" and result.ending == "passed":
            log.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                out.parent.rmdir()
        has_log, has_out, has_stacks = log.is_file(), result.has_out or out.is_dir(), stacks.is_file()
        if self._setup.folder is None:
            self._outbox.move_files(Path(self._setup.work, "files"), [log, stacks, out])
        return dataclasses.replace(
            result, has_log=has_log, has_out=has_out, has_stacks=has_stacks, processor=host.description()
        )

    def _check_arguments(self, request: TaskRequest) -> TaskResult:
        """Check that the engine in the cell's environment takes its arguments. This starts no process."""
        start, config = time.time(), CellConfig(request.config)
        python = self._interpreters[environment_key(request.config)]
        import_path = [*self._launcher.import_path(config), *self._environments[python].import_path]
        # With the lock, the first check parses the engine's source and the others use its result.
        with self._arguments_lock:
            mistake = find_unknown(config.driver, request.argument_names, import_path)
        cause = mistake.cause() if mistake else None
        return TaskResult(
            id=request.id, start=start, end=start, ending="error" if cause else "passed", cause=cause
        )

    def _run_prefetch(self, request: TaskRequest) -> TaskResult:
        """Download a cell's files, or build its environment and list the packages in it."""
        launcher, config = self._launcher, CellConfig(request.config)
        server = launcher.server_spec(config, "", warm=False)
        if request.task == "download":
            python = self._interpreters[environment_key(request.config)]
            return self._supervisors.run(server, launcher.process_spec(request, python, {}))
        python, build_command = resolve_interpreter(config.environment, self._setup)
        self._interpreters[environment_key(request.config)] = python
        Path(launcher.shared_folder(python)).mkdir(exist_ok=True)
        if build_command:
            build = self._supervisors.run(server, launcher.process_spec(request, python, {}, build_command))
            if build.ending != "passed":
                return build
        result = self._supervisors.run(server, launcher.process_spec(request, python, {}))
        if result.ending != "passed":
            return result
        # The cell's own folders come before the interpreter's, and other cells do not import from them.
        own_folders = launcher.import_path(config)
        shared_folders = [folder for folder in result.import_path if folder not in own_folders]
        self._environments[python] = dataclasses.replace(result, import_path=shared_folders)
        versions = {**result.versions, **package_versions(own_folders)}
        sources = source_folders(config.environment, self._setup)
        checkouts = find_checkouts([*own_folders, *shared_folders], sources)
        return dataclasses.replace(result, versions=versions, checkouts=checkouts)

    def _run_attempt(self, request: TaskRequest) -> TaskResult:
        launcher, config = self._launcher, CellConfig(request.config)
        python = self._interpreters[environment_key(request.config)]
        import_path = [*launcher.import_path(config), *self._environments[python].import_path]
        platform = self._describe_platform(request, python)
        cache = AttemptCache(self._setup, self._store, request, import_path, platform)
        with claim_ports() as first_port:
            if (part_variables := self._barrier.wait(request, first_port)) is None:
                now = time.time()
                return TaskResult(id=request.id, start=now, end=now, ending="interrupted")
            variables = {
                **part_variables,
                **env_vars.port_variables(first_port, driver_traits(config.driver)),
                **env_vars.cache_variables(str(cache.folder)),
                **env_vars.gpu_variables(self._devices),
            }
            server = launcher.server_spec(config, python, request.warm, request.gpus)
            cache.seed()
            self._caches[request.id] = cache
            try:
                on_idle = functools.partial(self._engines.on_idle, request, cache)
                result = self._supervisors.run(
                    server, launcher.process_spec(request, python, variables), on_idle
                )
            finally:
                del self._caches[request.id]
        return cache.finish(result, list(self._caches.values()))

    def _describe_platform(self, request: TaskRequest, python: str) -> str:
        """Describe the interpreter and the hardware that the attempt's code is compiled for."""
        gpus = [self._devices[gpu_id].gpu for gpu_id in request.gpus if gpu_id in self._devices]
        models = sorted({f"{gpu.name} {gpu.capability}" for gpu in gpus})
        return " ".join([self._environments[python].versions["python"], host.processor(), *models])
