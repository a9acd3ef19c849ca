"""Starts and stops Ray for one run: a private one on loopback, or a connection to a cluster.

These functions change the whole process, so they are called only in a `RayProcess`.
"""

import contextlib
import errno
import logging
import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from matrixrun.cell import import_hook, ray_patches
from matrixrun.cluster.ray_process import TransientRayError
from matrixrun.cluster.ray_versions import explain_failed_connection
from matrixrun.core.errors import RunError
from matrixrun.core.settings import Settings

logger = logging.getLogger(__name__)

_MIN_OBJECT_STORE_BYTES = 80 * 2**20
_QUIET_OPTIONS = {"logging_level": logging.ERROR, "log_to_driver": False, "configure_logging": True}
# By default, Ray tries to connect for twenty minutes.
_CONNECT_LIMITS = {"RAY_NUM_REDIS_GET_RETRIES": "2", "RAY_py_gcs_connect_timeout_s": "10"}


@contextlib.contextmanager
def embedded_ray(work: str, cpus: int = 1) -> Iterator[None]:
    """Start a minimal Ray on loopback, which only carries messages between the runner and its actors."""
    env = {
        **ray_patches.LOOPBACK_ENV,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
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
    ray = _import_ray(env, embedded=True)
    try:
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=0,
            object_store_memory=_MIN_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=f"{work}/ray",
            **_QUIET_OPTIONS,
        )
    except Exception as error:
        # Ray reports a slow start as an Exception or a RuntimeError, so only lasting faults are named.
        lasting = isinstance(error, OSError | ValueError) and not _is_network_fault(error)
        raise (RunError if lasting else TransientRayError)(f"Ray did not start: {error}") from error
    logger.info("Started a private Ray instance on loopback, in %s", work)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def joined_cluster(address: str, settings: Settings) -> Iterator[object]:
    """Connect to the cluster at `address`, and yield its `RemoteCluster`."""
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
    ray = _import_ray(env, embedded=False)
    try:
        # A plain connection fails at once if nothing listens, whereas Ray would retry.
        if host and port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **_QUIET_OPTIONS)
    except Exception as error:
        message = explain_failed_connection(address, error, ray.__version__)
        raise (TransientRayError if _is_network_fault(error) else RunError)(message) from error
    logger.info("Connected to the Ray cluster at %s", address)
    try:
        from matrixrun.cluster.remote import RemoteCluster

        with contextlib.closing(RemoteCluster(settings)) as cluster:
            yield cluster
    finally:
        ray.shutdown()


def _is_network_fault(error: Exception) -> bool:
    # Ray's error for a refused token is a ConnectionError too, and older releases do not define it.
    if type(error).__name__ == "AuthenticationError" or not isinstance(error, OSError):
        return False
    unreachable = (errno.EHOSTUNREACH, errno.ENETUNREACH, socket.EAI_AGAIN)
    return isinstance(error, ConnectionError | TimeoutError) or error.errno in unreachable


def _import_ray(env: Mapping[str, str | None], *, embedded: bool) -> Any:
    """Set the variables, or unset those that are None, and then import Ray and patch it."""
    for name, value in env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # Ray refuses to run beside AMD GPUs if this is set, as it is under SLURM. Cells still get it.
    os.environ.pop("ROCR_VISIBLE_DEVICES", None)
    # That handler prints a native stack for a plain SIGTERM.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    try:
        import_hook.install()
        import ray

        for patch in ray_patches.EMBEDDED if embedded else ():
            ray_patches.apply(patch)
    except (ImportError, RuntimeError) as error:
        raise RunError(str(error)) from error
    return ray
