"""The driver that runs a workload against any OpenAI-compatible server."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar
from urllib.parse import urlsplit

from matrixrun.cell import channel, parts, replicas
from matrixrun.cell.driver import Config, Metrics
from matrixrun.cell.drivers.openai import command, companions, harness, ray_serve
from matrixrun.cell.drivers.openai.api import Api
from matrixrun.cell.drivers.openai.client import Client
from matrixrun.cell.drivers.openai.connection import Address
from matrixrun.cell.drivers.openai.server import Server
from matrixrun.cell.measurements import Measurements
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import Engine, ModelDriver, Workload
from matrixrun.cell.sizing import memory
from matrixrun.cell.workload.load import parse_load
from matrixrun.cell.workload.rows import POOLING, Batch, load_batches
from matrixrun.core.config import CellConfig
from matrixrun.core.roles import Role


class ServerDriver(ModelDriver):
    """A driver whose engine is a server. A subclass only has to implement `server`."""

    required_key = "model.id"
    memory_model = "vllm_api_server"
    supports: ClassVar[tuple[str, ...]] = (
        "row_sampling",
        "n",
        "prompt_logprobs",
        "load",
        "lm_eval",
        "share_engine",
    )

    @classmethod
    def roles(cls, config: CellConfig) -> Sequence[Role]:
        return companions.spell_out(super().roles(config))

    def server(self, config: CellConfig) -> AbstractContextManager[Server]:
        """Start one server, or find it, and yield it once it is ready. Leaving stops what was started."""
        raise NotImplementedError

    def api(self, server: Server, config: CellConfig) -> Api:
        return Api(server, config.workload.task, config.model.id)

    def validate(self, config: Config) -> None:
        cell = CellConfig(config)
        if cell.workload.lm_eval:
            harness.validate(cell)
        load = parse_load(cell.workload, cell.parallel.max_replicas)
        if (task := cell.workload.task) in POOLING and any(
            batch.sampling.get("stream") for batch in load_batches(cell.workload)
        ):
            raise WorkloadError("workload.sampling.stream", f"the task {task} has nothing to stream")
        if load and task not in POOLING and cell.workload.sampling.get("stream") is False:
            raise WorkloadError("workload.sampling.stream", "under workload.load, answers are streamed")

    def requires(self, config: Config) -> tuple[str, ...]:
        return (*super().requires(config), *(["lm_eval"] if CellConfig(config).workload.lm_eval else []))

    def run(self, config: Config) -> Metrics:
        if parts.this_part().companion:
            return self._serve_other_parts(CellConfig(config))
        return super().run(config)

    def batches(self, config: Config) -> list[Batch]:
        return [] if CellConfig(config).workload.lm_eval else super().batches(config)

    def send_workload(self, engine: Engine, workload: Workload, replica: int) -> tuple[Measurements, Metrics]:
        cell = CellConfig(workload.config)
        if not cell.workload.lm_eval:
            return super().send_workload(engine, workload, replica)
        assert isinstance(engine, Client)
        server = engine.server
        if server.workloads > 1:
            channel.note("The prefix cache may have answered prompts of the earlier cells on this engine.")
        before = server.read_counters()
        metrics = harness.run(cell, server, self.api(server, cell), workload.out)
        return Measurements(counters=server.counters_since(before)), metrics

    def _serve_other_parts(self, config: CellConfig) -> Metrics:
        @contextmanager
        def serve(replica: int, barrier: replicas.Barrier) -> Iterator[None]:
            with self.server(config) as server:
                barrier("run")
                yield server.wait_while_alive()

        channel.send(channel.PhaseStarted("load"))
        replicas.run(serve, config.parallel.max_replicas, ranks=memory.ranks_per_node(config))
        return {}

    @contextmanager
    def engine(self, config: Config) -> Iterator[Engine]:
        cell = CellConfig(config)
        with self.server(cell) as server:
            yield Client(server, self.api(server, cell), cell)

    def reuse_engine(self, engine: Engine, config: Config) -> Engine:
        assert isinstance(engine, Client)
        cell = CellConfig(config)
        engine.server.require_alive()
        return Client(engine.server, self.api(engine.server, cell), cell)


class OpenAI(ServerDriver):
    supports = (*ServerDriver.supports, "server", "nodes", "roles")
    # The server is a new program or is already running, so a fork of the cell cannot be what broke it.
    warm_start_phases = ()

    @classmethod
    def loads_model(cls, config: CellConfig) -> bool:
        return not config.server.url

    def validate(self, config: Config) -> None:
        super().validate(config)
        cell = CellConfig(config)
        server, parallel = cell.server, cell.parallel
        if server.url and server.command:
            raise WorkloadError("server.url", "set server.url or server.command, but not both")
        if server.url:
            _validate_url(server.url)
            if parallel.world_size * parallel.dp * parallel.max_replicas * parallel.nodes > 1:
                raise WorkloadError("server.url", "a running server cannot be given parallel.*")
        elif server.command:
            command.validate(server.command)
            command.validate_parts(cell)
            if parallel.dp > 1 and ray_serve.__name__ in server.command:
                raise WorkloadError("parallel.dp", "server=ray_serve has no data parallelism: use vllm_serve")
        else:
            raise WorkloadError("driver", "openai needs server.url, or a server.command that starts one")
        if server.ready is not None and not (server.ready.startswith("/") and _is_one_word(server.ready)):
            raise WorkloadError("server.ready", f"it must be a path, such as /health, not {server.ready!r}")
        if server.api_key and not _is_one_word(server.api_key.strip()):
            raise WorkloadError("server.api_key", "it must be ASCII, with no space or line break inside")

    def fetch_key(self, config: Config) -> str | None:
        return None  # `model.id` is only a name here. A command downloads what it needs.

    def engine_settings(self, config: CellConfig) -> dict[str, object]:
        return {}  # The command is told nothing of the workload.

    def labels(self, config: Config) -> dict[str, str] | None:
        return None

    @contextmanager
    def server(self, config: CellConfig) -> Iterator[Server]:
        settings = config.server
        api_key, part = _api_key(config), parts.this_part()
        if config.engine and not command.takes_engine(settings.command or ()):
            unused = ", ".join(f"engine.{name}" for name in config.engine)
            channel.note(f"The server was not given {unused}.")
        with (
            nullcontext(Server(Address(settings.url, api_key)))
            if settings.url
            else command.start(config, api_key)
        ) as server:
            # Only a role's first node answers requests.
            if part.rank == 0:
                _wait_until_ready(server, config)
            # A router is ready as soon as one of its workers is, so the workload waits for them all.
            for role in () if part.companion else companions.server_roles(config):
                if role.name != part.role and role.config.server.command:
                    for other in companions.servers_of(role, _api_key(role.config)):
                        _wait_until_ready(other, role.config)
            yield server


def _api_key(config: CellConfig) -> str | None:
    return config.server.api_key and config.server.api_key.strip()


def _wait_until_ready(server: Server, config: CellConfig) -> None:
    server.wait_until_ready(
        config.server.ready or f"{server.address.base}/models", config.server.ready_timeout
    )


def _validate_url(url: str) -> None:
    try:
        parsed = urlsplit(url)
        is_valid = parsed.scheme in ("http", "https") and bool(parsed.hostname) and parsed.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not _is_one_word(url) or parsed.query or parsed.fragment:
        raise WorkloadError("server.url", f"it must be like http://127.0.0.1:8000/v1, not {url!r}")
    if "@" in parsed.netloc:
        raise WorkloadError("server.url", "it cannot hold a user or a password: set server.api_key")
    if parsed.path.rstrip("/").endswith(("/completions", "/embeddings")):
        raise WorkloadError("server.url", "it must be the base of the endpoints, which usually ends in /v1")


def _is_one_word(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text
