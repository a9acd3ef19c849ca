"""Turns a task request into the specs of its fork server and of its supervised process."""

import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matrixrun.cell import debugger
from matrixrun.cell import main as cell
from matrixrun.cell.driver import Driver, driver_traits
from matrixrun.cell.drivers.pytest.names import targets
from matrixrun.cell.parts import TOKEN_VARIABLE
from matrixrun.cell.roles import cell_roles
from matrixrun.core.accelerators import accelerator, visibility_variables
from matrixrun.core.cell import Config, digest
from matrixrun.core.config import CellConfig
from matrixrun.core.secrets import find_secrets
from matrixrun.node import env_vars
from matrixrun.node.environments import find_tool, resolve_interpreter
from matrixrun.node.fork_server_pool import ForkServerPool, ServerSpec
from matrixrun.node.messages import NodeSetup, TaskRequest
from matrixrun.node.parts import end_file
from matrixrun.node.supervisor_messages import ProcessSpec

# A download prints nothing for long stretches, and its duration is unrelated to the cell's timeouts.
_PREFETCH_TIMEOUT = {"total": 4 * 3600.0, "silence": None, "grace": None}


def can_start_warm(config: Config) -> bool:
    view = CellConfig(config)
    traits = driver_traits(view.driver)
    # A fork server can keep its imports from opening a device only through `torch.cuda`.
    if not accelerator(view.device).uses_torch_cuda and _imports_in_advance(view):
        return False
    return view.start == "warm" and traits.supports_warm_start


def _imports_in_advance(config: CellConfig) -> bool:
    traits = driver_traits(config.driver)
    return traits.needs_model or traits.preload is not Driver.preload or bool(config.environment.preload)


class Launcher:
    """Builds the specs and paths of one node's tasks."""

    def __init__(self, setup: NodeSetup) -> None:
        self._setup = setup
        self._secrets = find_secrets(setup.environ)
        self._py_spy = find_tool("py-spy")

    def server_spec(
        self, config: CellConfig, python: str, warm: bool, gpus: Sequence[str] = ()
    ) -> ServerSpec:
        if not warm:
            return ServerSpec(python=sys.executable, variables={})
        env = {**cell.variables(dict(config.raw)), **config.env}
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] = env_vars.python_path(self._setup, (), env)
        traits, preload = driver_traits(config.driver), config.environment.preload
        # If nothing is imported in advance, one server can serve cells whose variables differ.
        if not _imports_in_advance(config):
            return ServerSpec(python=python, variables=env_vars.startup_variables(env))
        import_config = {
            "driver": config.driver,
            "device": config.device,
            "env": config.env,
            "environment": {"preload": preload},
        }
        if not traits.collects_tests:
            return ServerSpec(python=python, variables=env, config=import_config, paths=self._paths(config))
        # Test files are imported as in an attempt. They may count its GPUs, or keep their numbers.
        import_config["pytest"] = {"tests": targets(config.pytest), "args": config.pytest.args}
        env |= {
            "PYTHONPATH": env_vars.python_path(self._setup, self._paths(config), config.env),
            **visibility_variables(config.device, gpus),
            "MATRIXRUN_SHARED": self.shared_folder(python),
        }
        return ServerSpec(python=python, variables=env, config=import_config, cwd=self._setup.cwd)

    def process_spec(
        self,
        request: TaskRequest,
        python: str,
        variables: Mapping[
            str, str
        ],  # The variables for the attempt's ports, its other parts and its compile cache.
        command: Sequence[str] | None = None,  # A replacement for the task's usual command.
    ) -> ProcessSpec:
        setup, config = self._setup, CellConfig(request.config)
        scratch, prefix = f"{setup.work}/{request.id}", self.path_prefix(request)
        paths = self._paths(config)
        is_attempt = request.task == "attempt"
        if is_attempt and driver_traits(config.driver).runs_command:
            command = config.command
        attempt_phase = "run" if command else "start"
        return ProcessSpec(
            task_id=request.id,
            command=command or [python, "-m", "matrixrun.node.entry", request.task],
            variables={
                "PATH": env_vars.search_path(setup, python),
                "RAY_TMPDIR": f"{scratch}/tmp",
                "RAY_AUTH_TOKEN": secrets.token_hex(16),
                **env_vars.cache_variables(scratch),
                **variables,
                **({**debugger.VARIABLES, "TERM": request.terminal.name} if request.terminal else {}),
                **cell.variables(dict(request.config)),
                **config.env,
                "PYTHONPATH": env_vars.python_path(setup, paths if is_attempt else (), config.env),
                **visibility_variables(config.device, request.gpus),
                "MATRIXRUN_ATTEMPT": str(request.number),
                "MATRIXRUN_OUT": prefix,
                "MATRIXRUN_SHARED": self.shared_folder(python),
            },
            cwd=setup.cwd,
            scratch=scratch,
            path_prefix=prefix,
            raw_timeout=config.timeout.raw if is_attempt else _PREFETCH_TIMEOUT,
            log_cap=setup.log_cap,
            secrets={**find_secrets(request.config), **self._secrets, **_token_secret(variables)},
            config=request.config,
            paths=paths,
            phase=attempt_phase if is_attempt else request.task,
            warm=request.warm,
            needs_result=command is None,
            # A debugged cell's input comes on the connection that the next attempt's spec would use.
            keeps_engine=request.keeps_engine and not request.terminal,
            py_spy=self._py_spy,
            terminal=request.terminal,
            end_file=end_file(setup, request.id) if request.part.count > 1 else None,
        )

    def path_prefix(self, request: TaskRequest) -> str:
        """Return where this node writes the task's files."""
        root = self._setup.folder or f"{self._setup.work}/files"
        return f"{root}/{request.path_prefix}"

    def shared_folder(self, python: str) -> str:
        """Return the folder that all tasks of this interpreter share during the run."""
        return f"{self._setup.work}/shared-{digest(python)[:8]}"

    def import_path(self, config: CellConfig) -> list[str]:
        """Return the folders that a cell imports from before those of its interpreter."""
        return env_vars.python_path(self._setup, self._paths(config), config.env).split(os.pathsep)[1:]

    def _paths(self, config: CellConfig) -> tuple[str, ...]:
        """Return `environment.paths` as absolute paths on this node."""
        return tuple(
            self._setup.path_map.get(path) or _absolute_path(self._setup.cwd, path)
            for path in config.environment.import_folders
        )


def _token_secret(variables: Mapping[str, str]) -> dict[str, str]:
    return {TOKEN_VARIABLE: token} if (token := variables.get(TOKEN_VARIABLE)) else {}


@functools.cache
def _absolute_path(cwd: str, path: str) -> str:
    return os.path.normpath(Path(cwd, os.path.expanduser(path)))  # noqa: PTH111


def prestart_servers(setup: NodeSetup, configs: Iterable[Config]) -> ForkServerPool:
    """Start the fork servers that these cells will use, unless they need an environment or a lease first."""
    env_vars.install_site(setup.work)
    servers, launcher = ForkServerPool(setup), Launcher(setup)
    for config in (role.config for raw in configs for role in cell_roles(CellConfig(raw))):
        python, build_command = resolve_interpreter(config.environment, setup)
        needs_lease = driver_traits(config.driver).collects_tests and config.resources.gpus
        for warm in {False, not (build_command or needs_lease) and can_start_warm(config.raw)}:
            # The agent will get the same error when it starts the server, and will report it.
            with contextlib.suppress(OSError, ValueError):
                servers.start(launcher.server_spec(config, python, warm))
    return servers
