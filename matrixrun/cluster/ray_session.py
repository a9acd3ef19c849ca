"""Starts and stops Ray for one run: a private one on loopback, or a connection to a cluster."""

import contextlib
import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from matrixrun.cell import import_hook, processes, ray_patches
from matrixrun.cluster.ray_versions import explain_failed_connection
from matrixrun.core.errors import RunError
from matrixrun.node.janitor import Janitor

logger = logging.getLogger(__name__)

_MIN_OBJECT_STORE_BYTES = 80 * 2**20
_QUIET_OPTIONS = {"logging_level": logging.ERROR, "log_to_driver": False, "configure_logging": True}
# By default, Ray tries to connect for twenty minutes.
_CONNECT_LIMITS = {"RAY_NUM_REDIS_GET_RETRIES": "2", "RAY_py_gcs_connect_timeout_s": "10"}
# Ray reads its token once per process, so every run in this process must use the same one.
_AUTH_TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def private_ray(work: str, janitor: Janitor) -> Iterator[None]:
    """Start a minimal Ray on loopback, which only carries messages between the runner and its actors."""
    env = {
        **ray_patches.LOOPBACK_ENV,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,
        "RAY_TMPDIR": work,
        # Under memory pressure Ray would kill the actor, and with it every cell on the node.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_enable_metrics_collection": "0",
        # Under `uv run`, Ray would upload the working folder and start its workers through uv.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_RUNTIME_ENV_HOOK": None,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
        "RAY_JOB_ID": None,
        "RAY_ADDRESS": None,
    }
    with _temporary_env(env), _import_ray(embedded=True) as ray:
        children = [process.pid for process in processes.live_descendants() if process.parent == os.getpid()]
        try:
            ray.init(
                address="local",
                num_cpus=1,
                num_gpus=0,
                object_store_memory=_MIN_OBJECT_STORE_BYTES,
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=f"{work}/ray",
                **_QUIET_OPTIONS,
            )
        except Exception as error:
            raise RunError(f"Ray did not start: {error}") from error
        finally:
            janitor.register(processes.live_descendants(exclude=children))
        logger.info("Started a private Ray on loopback, in %s", work)
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to the existing Ray cluster at `address`."""
    if address == "local" or address.startswith(("ray://", "http")):
        raise RunError(
            f"cluster.address={address}: give the head's HOST:PORT, or `auto` on one of its nodes."
            " From outside, submit matrixrun as a Ray job."
        )
    env = {name: os.environ.get(name, value) for name, value in _CONNECT_LIMITS.items()}
    env["RAY_USAGE_STATS_ENABLED"] = "0"
    host, _, port = address.rpartition(":")
    if host in ("127.0.0.1", "localhost"):
        env |= ray_patches.LOOPBACK_ENV
    with _temporary_env(env), _import_ray(embedded=False) as ray:
        try:
            # A plain connection fails at once if nothing listens, whereas Ray would retry.
            if host and port.isdigit():
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            ray.init(address=address, **_QUIET_OPTIONS)
        except Exception as error:
            raise RunError(explain_failed_connection(address, error, ray.__version__)) from error
        logger.info("Connected to the Ray cluster at %s", address)
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _import_ray(*, embedded: bool) -> Iterator[Any]:
    """Import Ray and patch it, without letting it replace this process's exception and signal handlers."""
    excepthook = sys.excepthook
    # That handler prints a native stack for a plain SIGTERM.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    with contextlib.ExitStack() as stack:
        try:
            if embedded:
                import_hook.install()
            import ray

            patches = ray_patches.EMBEDDED if embedded else ()
            stack.enter_context(ray_patches.applied(ray_patches.KEEP_SIGTERM_HANDLER, *patches))
        except RuntimeError as error:
            raise RunError(str(error)) from error
        finally:
            sys.excepthook = excepthook
        if ray.is_initialized():
            raise RunError("this process is already connected to Ray: call ray.shutdown() first")
        yield ray


@contextlib.contextmanager
def _temporary_env(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or unset those that are None. Leaving also undoes whatever Ray has set meanwhile."""
    original = dict(os.environ)
    try:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)
