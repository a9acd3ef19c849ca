"""The driver that runs a workload against `vllm serve`, over HTTP on loopback."""

import json
import multiprocessing
import os
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from matrixrun.cell import channel, private_ray, shutdown
from matrixrun.cell.driver import Config
from matrixrun.cell.drivers.vllm import patches, releases
from matrixrun.cell.drivers.vllm.arguments import engine_arguments
from matrixrun.cell.drivers.vllm.offline import Vllm, find_shared_memory
from matrixrun.cell.drivers.vllm.serve_client import HOST, Client
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import Engine, import_available
from matrixrun.cell.outputs import Answer
from matrixrun.cell.processes import describe_exit, wait_for_exit
from matrixrun.cell.workload import adapters
from matrixrun.cell.workload.rows import POOLING, Batch, load_batches
from matrixrun.core.config import CellConfig

_CLI = "vllm.entrypoints.cli.main"
# The command line and the server import these only once they run.
_MODULES = (
    _CLI,
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.async_llm",
)
_ADDRESS_FLAGS = ("host", "port", "uds", "api_key", "ssl_keyfile", "ssl_certfile", "grpc", "headless")
_MAX_CONCURRENT_REQUESTS = 64
_POLL_SECONDS = 0.1
_CRASH_WAIT_SECONDS = 1.0
_STOP_SECONDS = 30.0


class ServerDied(Exception):
    """Raised if the server exits while it is needed. An error in its log outranks this one as the cause."""


class VllmServe(Vllm):
    memory_model = "vllm_api_server"
    simpler_driver = "vllm"
    has_repro_script = False

    def validate(self, config: Config) -> None:
        cell = CellConfig(config)
        super().validate(config)
        for name in cell.engine:
            if name.replace("-", "_") in _ADDRESS_FLAGS:
                problem = "vllm_serve chooses how its server is reached: plain HTTP on loopback, with a key"
                raise WorkloadError(f"engine.{name}", problem)
        # vLLM reads one config file, which here holds the API key. Planning could not see into another.
        if cell.engine.get("config") is not None:
            problem = "vllm_serve takes no config file: set its options as engine.* and parallel.* keys"
            raise WorkloadError("engine.config", problem)
        if (task := cell.workload.task) in POOLING and any(
            batch.sampling.get("stream") for batch in load_batches(cell.workload)
        ):
            raise WorkloadError("workload.sampling.stream", f"the task {task} has nothing to stream")

    def preload(self, config: Config) -> None:
        import_available(_MODULES)
        super().preload(config)

    @contextmanager
    def engine(self, config: Config) -> Iterator[Engine]:
        cell = CellConfig(config)
        port, api_key = _claim_port(self.copies(config)), secrets.token_hex(16)
        arguments = command_line(engine_arguments(cell), adapters.adapter_folders(cell), port)
        patches.use_attempt_temp_folder()
        with private_ray.for_backend(cell):
            skip_garbage_collection = patches.install_fast_exit()
            process = multiprocessing.get_context("fork").Process(
                target=_run_server, args=(arguments, api_key)
            )
            process.start()
            segments: set[Path] = set()
            try:
                server = _ServerEngine(process, port, api_key)
                server.wait_for_health()
                segments = find_shared_memory()
                yield server
                server.require_alive("after its last answer")
            finally:
                skip_garbage_collection()
                process.terminate()
                stopped = wait_for_exit(process, _STOP_SECONDS)
                process.kill()
                process.join()
                for segment in segments:
                    segment.unlink(missing_ok=True)
            if not stopped:
                shutdown.report(f"the server was still running {_STOP_SECONDS:g} s after SIGTERM")
            elif process.exitcode and process.exitcode != -signal.SIGTERM:
                shutdown.report(f"the server {describe_exit(process.exitcode)} while it shut down")


def command_line(engine: Mapping[str, Any], adapter_folders: Mapping[str, str], port: int) -> list[str]:
    """Convert an engine's keyword arguments, and its LoRA adapters, into arguments of `vllm`."""
    # Otherwise the model's own sampling defaults would apply, which they do under no other driver.
    options = {"generation_config": "vllm", **engine, "host": HOST, "port": port}
    if adapter_folders:
        modules = [{"name": name, "path": path} for name, path in adapter_folders.items()]
        options["lora_modules"] = [*(options.get("lora_modules") or ()), *modules]
    arguments = ["serve", options.pop("model")]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if value is None or value == [] or (value is False and not releases.can_negate(name)):
            continue
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            arguments += [f"--{flag}", *map(_flag_value, value)]
        else:
            arguments.append(f"--{flag}={_flag_value(value)}")
    return arguments


def _flag_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _claim_port(replicas: int) -> int:
    if replicas == 1:
        return int(os.environ["MATRIXRUN_PORT"])
    # Each replica has its own part of the attempt's ports, from VLLM_PORT on.
    port = int(os.environ["VLLM_PORT"])
    os.environ["VLLM_PORT"] = str(port + 1)
    return port


def _run_server(arguments: list[str], api_key: str) -> None:
    """Run `vllm` in this process if it was preloaded, or else replace this process with it."""
    print(shlex.join(["vllm", *arguments]), flush=True)
    # The key goes in a file that only this user can read. Others could read a flag, and vLLM 0.26 hashes
    # VLLM_API_KEY into the name of its compile cache, so a new key there would compile everything again.
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", delete=False) as file:
        json.dump({"api-key": api_key}, file)
    arguments = [*arguments, "--config", file.name]
    patches.alias_cpu_build()
    if _CLI in sys.modules:
        # The command line would choose spawn, and every process of the engine would import vLLM again.
        os.environ.setdefault(patches.START_METHOD_VARIABLE, "fork")
        sys.argv = ["vllm", *arguments]
        sys.modules[_CLI].main()
        return
    script = shutil.which("vllm", path=Path(sys.executable).parent)
    command = [script] if script else [sys.executable, "-m", _CLI]
    os.execv(command[0], [*command, *arguments])


class _ServerEngine:
    """Sends rows to a server concurrently, and raises `ServerDied` if its process exits."""

    def __init__(self, process: BaseProcess, port: int, api_key: str) -> None:
        self._process, self._client = process, Client(port, api_key, channel.Heartbeat().beat)

    def wait_for_health(self) -> None:
        while not self._client.is_healthy():
            self.require_alive("before it was healthy")
            time.sleep(_POLL_SECONDS)

    def require_alive(self, when: str = "while it was serving") -> None:
        if (status := self._process.exitcode) is not None:
            raise ServerDied(f"the server {describe_exit(status)} {when}") from None

    def answer(self, batch: Batch) -> list[Answer]:
        self._client.check_parameters(batch)
        pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
        try:
            requests = [pool.submit(self._client.send, batch, row) for row in batch.rows]
            pending = set(requests)
            while pending:
                self.require_alive()
                done, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                for request in done:
                    # A crash first shows as a broken connection, but the exit status is the better error.
                    if request.exception() and wait_for_exit(self._process, _CRASH_WAIT_SECONDS):
                        self.require_alive()
                    request.result()
            return [request.result() for request in requests]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
