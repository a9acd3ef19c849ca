"""The driver that runs a workload against `vllm serve`, on one node or several."""

import functools
import json
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from matrixrun.cell import parts, private_ray
from matrixrun.cell.driver import Config
from matrixrun.cell.drivers.openai.api import Api
from matrixrun.cell.drivers.openai.command import flag_value
from matrixrun.cell.drivers.openai.driver import ServerDriver
from matrixrun.cell.drivers.openai.server import HOST, Server, claim_port, local_address, start
from matrixrun.cell.drivers.vllm import (
    disaggregation,
    kv_connectors,
    nodes,
    parallel_limits,
    patches,
    releases,
)
from matrixrun.cell.drivers.vllm.arguments import engine_arguments, release_first_port
from matrixrun.cell.drivers.vllm.offline import LOOPBACK_VARIABLES, Vllm, find_shared_memory
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import import_available
from matrixrun.cell.workload import adapters
from matrixrun.core import shell
from matrixrun.core.config import CellConfig
from matrixrun.core.roles import Role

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


class VllmApi(Api):
    """The requests of the installed release of vLLM."""

    def translate(self, sampling: Mapping[str, Any]) -> dict[str, Any]:
        fields = dict(sampling)
        if releases.lacks(releases.STRUCTURED_OUTPUTS):
            fields |= releases.guided_fields(fields.pop("structured_outputs", None) or {})
        return fields

    def token_id_fields(self, body: Mapping[str, Any]) -> dict[str, Any]:
        if not releases.lacks(releases.RETURN_TOKEN_IDS):
            return {"return_tokens_as_token_ids": True, "return_token_ids": True}
        # Such a server gives token ids only with their log-probabilities.
        return {"return_tokens_as_token_ids": True, "logprobs": body.get("logprobs") or 0}


class VllmServe(ServerDriver, Vllm):
    simpler_driver = "vllm"
    has_repro_script = False
    supports = (*ServerDriver.supports, "nodes", "roles")

    @classmethod
    def roles(cls, config: CellConfig) -> Sequence[Role]:
        return disaggregation.order_roles(super().roles(config))

    @classmethod
    def why_refused(cls, config: CellConfig) -> str | None:
        reason = parallel_limits.why_refused(config) or nodes.why_refused(config)
        return reason or (kv_connectors.why_refused(config) if disaggregation.is_used(config) else None)

    def validate(self, config: Config) -> None:
        cell = CellConfig(config)
        super().validate(config)
        for name in cell.engine:
            if name in _ADDRESS_FLAGS:
                problem = "vllm_serve chooses how its server is reached: plain HTTP on loopback, with a key"
                raise WorkloadError(f"engine.{name}", problem)
        # vLLM reads one config file, which here holds the API key. Planning could not see into another.
        if cell.engine.get("config") is not None:
            problem = "vllm_serve takes no config file: set its options as engine.* and parallel.* keys"
            raise WorkloadError("engine.config", problem)
        nodes.validate(cell)
        disaggregation.validate(cell)

    def requires(self, config: Config) -> tuple[str, ...]:
        cell = CellConfig(config)
        return (
            *super().requires(config),
            *(kv_connectors.requires(cell) if disaggregation.is_used(cell) else ()),
        )

    def variables(self, config: Config) -> dict[str, str]:
        # The node sets these: to loopback, or to its own address for a cell that spans nodes.
        return {
            name: value for name, value in super().variables(config).items() if name not in LOOPBACK_VARIABLES
        }

    def preload(self, config: Config) -> None:
        import_available(_MODULES)
        super().preload(config)

    def engine_settings(self, config: CellConfig) -> dict[str, object]:
        names = adapters.adapter_names(config) if config.engine.get("enable_lora") else []
        return {**super().engine_settings(config), "the adapters that the rows name": sorted(names)}

    def api(self, server: Server, config: CellConfig) -> Api:
        # The server knows its model by a local path, and answers with it if a request names none.
        return VllmApi(server, config.workload.task, model=None)

    @contextmanager
    def server(self, config: CellConfig) -> Iterator[Server]:
        has_proxy = disaggregation.is_used(config) and not parts.this_part().companion
        with (
            _start_server(config) as own,
            disaggregation.behind_proxy(own, config) if has_proxy else nullcontext(own) as server,
        ):
            yield server


@contextmanager
def _start_server(config: CellConfig) -> Iterator[Server]:
    """Run this part's `vllm serve`. A follower has no API, so it is yielded without a wait."""
    part = parts.this_part()
    port, api_key = claim_port(config.parallel.max_replicas), parts.token() or secrets.token_hex(16)
    # Only the server of a companion gets requests from another node.
    host = part.host if part.companion else HOST
    engine = engine_arguments(config) | nodes.arguments(config)
    if disaggregation.is_used(config):
        engine["kv_transfer_config"] = kv_connectors.prepare(config)
    arguments = command_line(engine, adapters.adapter_folders(config), port, host)
    release_first_port(config)
    patches.use_attempt_temp_folder()
    patches.keep_stores_on_loopback()
    with private_ray.for_backend(config):
        skip_garbage_collection = patches.install_fast_exit()
        serve = functools.partial(_run_server, arguments, api_key)
        segments: set[Path] = set()
        try:
            with start(serve, local_address(port, api_key, host)) as server:
                try:
                    if part.rank == 0:
                        server.wait_until_ready("/health")
                    segments = find_shared_memory()
                    yield server
                finally:
                    skip_garbage_collection()
        finally:
            for segment in segments:
                segment.unlink(missing_ok=True)


def command_line(
    engine: Mapping[str, Any], adapter_folders: Mapping[str, str], port: int, host: str = HOST
) -> list[str]:
    """Convert an engine's keyword arguments, and its LoRA adapters, into arguments of `vllm`."""
    # Otherwise the model's own sampling defaults would apply, which they do under no other driver.
    options = {"generation_config": "vllm", **engine, "host": host, "port": port}
    if "data_parallel_size" in options:
        # vLLM would start an API server for each rank, and the cell has reserved no cores for them.
        options.setdefault("api_server_count", 1)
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
            arguments += [f"--{flag}", *map(flag_value, value)]
        else:
            arguments.append(f"--{flag}={flag_value(value)}")
    return arguments


def _run_server(arguments: list[str], api_key: str) -> None:
    """Run `vllm` in this process if it was preloaded, or else replace this process with it."""
    print(shell.join(["vllm", *arguments]), flush=True)
    # The key goes in a file that only this user can read. Others could read a flag, and vLLM 0.26 hashes
    # VLLM_API_KEY into the name of its compile cache, so a new key there would compile everything again.
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", delete=False) as file:
        json.dump({"api-key": api_key}, file)
    arguments = [*arguments, "--config", file.name]
    patches.alias_cpu_build()
    if _CLI in sys.modules:
        # The command line would choose spawn, and every process of the engine would import vLLM again.
        os.environ.setdefault(patches.START_METHOD_VARIABLE, "fork")
        patches.skip_port_lookup()
        sys.argv = ["vllm", *arguments]
        sys.modules[_CLI].main()
        return
    script = shutil.which("vllm", path=Path(sys.executable).parent)
    command = [script] if script else [sys.executable, "-m", _CLI]
    os.execv(command[0], [*command, *arguments])
