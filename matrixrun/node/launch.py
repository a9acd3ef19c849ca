"""Turns an order into the server that it needs and the task for its supervisor."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from matrixrun.cell import main as cell
from matrixrun.cell.driver import Driver, driver_traits
from matrixrun.core.cell import Config, digest
from matrixrun.core.secrets import find_secrets
from matrixrun.node import env_vars
from matrixrun.node.environments import find_tool, interpreter
from matrixrun.node.fork_server_pool import ForkServerPool, ServerSpec
from matrixrun.node.messages import NodeSetup, TaskRequest
from matrixrun.node.process_spec import ProcessSpec

# A download prints nothing for long stretches, and how long it may take has nothing to do with the cell.
_PREPARATION_TIMEOUT = {"total": 4 * 3600.0, "silence": None, "grace": None}


def can_start_warm(config: Config) -> bool:
    return config["start"] == "warm" and driver_traits(config["driver"]).supports_warm_start


class Launcher:
    def __init__(self, setup: NodeSetup) -> None:
        self._setup = setup
        self._secrets = find_secrets(setup.environ)
        self._py_spy = find_tool("py-spy")

    def server(self, config: Config, python: str, warm: bool) -> ServerSpec:
        if not warm:
            return ServerSpec(python=sys.executable, variables={})
        env = {**cell.variables(dict(config)), **config["env"]}
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] = env_vars.python_path(self._setup, (), env)
        # With no imports to get wrong, one server can serve cells whose variables differ.
        traits = driver_traits(config["driver"])
        if (
            not traits.needs_model
            and traits.preload is Driver.preload
            and not config["environment"]["preload"]
        ):
            return ServerSpec(python=python, variables=env_vars.read_at_start(env))
        needed = {key: config[key] for key in ("driver", "device", "env")}
        needed["environment"] = {"preload": config["environment"]["preload"]}
        return ServerSpec(python=python, variables=env, config=needed, paths=self._paths(config))

    def task(
        self, order: TaskRequest, python: str, own: dict[str, str], command: Sequence[str] | None = None
    ) -> ProcessSpec:
        """`own` are variables for what the attempt has claimed. `command` replaces the order's."""
        setup, config = self._setup, order.config
        scratch, stem = f"{setup.work}/{order.id}", self.stem(order)
        paths = self._paths(config)
        attempt = order.task == "attempt"
        if attempt and driver_traits(config["driver"]).runs_command:
            command = config["command"]
        return ProcessSpec(
            command=command or [python, "-m", "matrixrun.node.entry", order.task],
            variables={
                "PATH": env_vars.search_path(setup, python),
                "RAY_TMPDIR": f"{scratch}/tmp",
                "RAY_AUTH_TOKEN": secrets.token_hex(16),
                **env_vars.cache_variables(scratch),
                **own,
                **cell.variables(dict(config)),
                **config["env"],
                "PYTHONPATH": env_vars.python_path(setup, paths if attempt else (), config["env"]),
                "CUDA_VISIBLE_DEVICES": ",".join(order.gpus),
                "MATRIXRUN_ATTEMPT": str(order.number),
                "MATRIXRUN_OUT": stem,
                "MATRIXRUN_SHARED": self.shared(python),
            },
            cwd=setup.cwd,
            scratch=scratch,
            path_prefix=stem,
            timeout=config["timeout"] if attempt else _PREPARATION_TIMEOUT,
            log_cap=setup.log_cap,
            secrets={**find_secrets(config), **self._secrets},
            config=config,
            paths=paths,
            phase=("run" if command else "start") if attempt else order.task,
            warm=order.warm,
            reports=command is None,
            py_spy=self._py_spy,
        )

    def stem(self, order: TaskRequest) -> str:
        return f"{self._setup.folder or f'{self._setup.work}/files'}/{order.path_prefix}"

    def shared(self, python: str) -> str:
        return f"{self._setup.work}/shared-{digest(python)[:8]}"

    def import_path(self, config: Config) -> list[str]:
        """Return the folders that a cell imports from before those of its interpreter."""
        return env_vars.python_path(self._setup, self._paths(config), config["env"]).split(os.pathsep)[1:]

    def _paths(self, config: Config) -> tuple[str, ...]:
        paths = config["environment"]["paths"]
        return tuple(
            self._setup.path_map.get(path)
            or os.path.normpath(Path(self._setup.cwd, os.path.expanduser(path)))  # noqa: PTH111
            for path in (["."] if paths is None else paths)
        )


def prestart_servers(setup: NodeSetup, configs: Iterable[Config]) -> ForkServerPool:
    """Start the servers that these cells will ask for, where no environment has to be built first."""
    env_vars.install_site(setup.work)
    servers, launcher = ForkServerPool(setup), Launcher(setup)
    for config in configs:
        python, build = interpreter(config["environment"], setup)
        for warm in {False, not build and can_start_warm(config)}:
            with contextlib.suppress(
                OSError, ValueError
            ):  # The node will meet the same fault, and report it.
                servers.start(launcher.server(config, python, warm))
    return servers
