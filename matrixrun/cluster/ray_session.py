"""Starts and stops Ray for one run: a private one on loopback, or a connection to a cluster."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from matrixrun.cell import loopback, processes
from matrixrun.core.errors import RunError
from matrixrun.node.janitor import Janitor

_SMALLEST_OBJECT_STORE = 80 * 2**20
_NODE_STARTS_WITHIN = 10.0
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False, "configure_logging": True}
_token = secrets.token_hex(32)  # Ray reads it once per process, so a second run must bring the same.

_Patch = tuple[Any, str, Any]


@contextlib.contextmanager
def private_ray(work: str, janitor: Janitor) -> Iterator[None]:
    """It only carries messages between the runner and its actors, so all else of Ray is left out."""
    variables = {
        **loopback.VARIABLES,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _token,
        "RAY_TMPDIR": work,
        # Under memory pressure Ray would kill the actor, and with it the cells that are not to blame.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_enable_metrics_collection": "0",
        # Under `uv run`, Ray would upload the working folder and start its workers through uv.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_RUNTIME_ENV_HOOK": None,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
        "RAY_JOB_ID": None,
        "RAY_ADDRESS": None,
    }
    loopback.isolate_ray()
    with _environment(variables), _ray() as ray, contextlib.ExitStack() as patches:
        for owner, name, value in _isolation_patches(ray):
            patches.enter_context(_replaced(owner, name, value))
        for owner, name, value in _startup_patches(ray):
            if hasattr(owner, name):
                patches.enter_context(_replaced(owner, name, value))
        before = [each.pid for each in processes.live_descendants() if each.parent == os.getpid()]
        try:
            ray.init(
                address="local",
                num_cpus=1,
                num_gpus=0,
                object_store_memory=_SMALLEST_OBJECT_STORE,
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=f"{work}/ray",
                **_QUIET,
            )
        except Exception as error:
            raise RunError(f"Ray did not start: {error}") from error
        finally:
            janitor.register(processes.live_descendants(exclude=before))
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    if address == "local" or address.startswith(("ray://", "http")):
        raise RunError(
            f"cluster.address={address}: give the head's HOST:PORT, or `auto` on one of its nodes."
            " From outside, submit matrixrun as a Ray job."
        )
    # Ray's own default is to try for twenty minutes.
    patience = {"RAY_NUM_REDIS_GET_RETRIES": "2", "RAY_py_gcs_connect_timeout_s": "10"}
    variables = {name: os.environ.get(name, value) for name, value in patience.items()}
    if address.rpartition(":")[0] in ("127.0.0.1", "localhost"):
        variables |= loopback.VARIABLES
    with _environment({**variables, "RAY_USAGE_STATS_ENABLED": "0"}), _ray() as ray:
        try:
            _require_listener(address)
            ray.init(address=address, **_QUIET)
        except Exception as error:
            raise RunError(f"cannot reach the Ray cluster at cluster.address={address}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()


def _require_listener(address: str) -> None:
    host, _, port = address.rpartition(":")
    if host and port.isdigit():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextlib.contextmanager
def _ray() -> Iterator[Any]:
    excepthook = sys.excepthook
    # That handler prints a native stack for a plain SIGTERM.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    import ray._private.node

    sys.excepthook = excepthook
    if ray.is_initialized():
        raise RunError("this process is already connected to Ray: call ray.shutdown() first")
    # Ray's handler for SIGTERM exits on the spot, before any report is written.
    with _replaced(ray._private.utils, "set_sigterm_handler", lambda handler: None):
        yield ray


def _isolation_patches(ray: Any) -> Iterator[_Patch]:
    yield ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False
    # A CI signals the runner's whole group, and a runner whose Ray has died is aborted.
    services = ray._private.services
    yield services, "ConsolePopen", functools.partial(services.ConsolePopen, process_group=0)


def _startup_patches(ray: Any) -> Iterator[_Patch]:
    """Each saves up to a second, so a name that another version of Ray lacks costs time only."""
    node, services = ray._private.node.Node, ray._private.services
    kill: Any = getattr(node, "kill_all_processes", None)
    get_node: Any = getattr(services, "get_node", None)

    def kill_at_once(node: Any, **options: Any) -> None:
        kill(node, check_alive=False, allow_graceful=False, wait=True)

    def get_node_promptly(address: str, *arguments: Any, **options: Any) -> Any:
        """Ray looks for its node once a second."""
        with contextlib.suppress(Exception):
            state = ray._private.state.GlobalState()
            state._initialize_global_state(services._get_gcs_client_options(address))
            processes.wait_until(lambda: bool(state.node_table()), _NODE_STARTS_WITHIN)
        return get_node(address, *arguments, **options)

    yield node, "start_monitor", lambda node: None
    yield node, "start_log_monitor", lambda node: None
    yield node, "kill_all_processes", kill_at_once
    yield services, "get_node", get_node_promptly
    # With this answer Ray starts its agent in the minimal form.
    yield ray._private.utils, "get_dashboard_dependency_error", ImportError
    # They import pydantic, Starlette and Arrow, whose types no message holds.
    yield sys.modules.get("ray.util.serialization_addons"), "apply", lambda context: None


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Also undoes whatever Ray itself sets meanwhile."""
    before = dict(os.environ)
    try:
        for name, value in variables.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
