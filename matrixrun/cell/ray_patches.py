"""Every patch of Ray's private code.

A safety patch keeps Ray on loopback, so a missing target is an error. A speed patch only shortens Ray's
start or stop, so a missing target is logged. `import_hook` loads this file in any Python that imports Ray,
so its top level imports only the standard library and uses no recent syntax.
"""

from __future__ import annotations

import functools
import importlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# The package that holds the function that requests metadata, from each release on. Ray 2.47 has none.
_METADATA_PACKAGES = (((2, 49), "ray._common"), ((2, 48), "ray._private"))
_NO_DASHBOARD_NOTE = (
    "matrixrun: this Ray gets no dashboard by default, so its state and job APIs are off."
    " See docs/ray-and-serve.md."
)
_NODE_START_TIMEOUT = 10.0
# The raylet demands a command for each agent, and exits with it. This one only waits for the raylet to exit.
_IDLE_CODE = "import os, time\nraylet = os.getppid()\nwhile os.getppid() == raylet != 1: time.sleep(1)"
_IDLE_COMMAND = subprocess.list2cmdline([sys.executable, "-I", "-S", "-c", _IDLE_CODE])  # As Ray quotes it.
# A port of -1 marks a service that is not in use.
_NO_AGENT_FLAGS = {
    "dashboard_agent_command": _IDLE_COMMAND,
    "dashboard_agent_listen_port": "-1",
    "metrics_agent_port": "-1",
    "metrics_export_port": "-1",
    "runtime_env_agent_command": _IDLE_COMMAND,
    "runtime_env_agent_port": "-1",
}


class Patch(NamedTuple):
    target: str  # MODULE:ATTRIBUTE, where the attribute may be dotted.
    replace: Callable[[Any], Any]  # Takes the original and returns its replacement.
    required: bool = False  # True for a safety patch.


def _no_op(original: Any) -> Callable[..., None]:
    return lambda *args, **kwargs: None


def _only_with_dashboard(start_api_server: Any) -> Callable[..., None]:
    def start(node: Any, **options: Any) -> None:
        if options.get("include_dashboard"):
            start_api_server(node, **options)
        elif options.get("include_dashboard") is None:
            print(_NO_DASHBOARD_NOTE, file=sys.stderr, flush=True)

    return start


def _without_grace(kill_all_processes: Any) -> Callable[..., None]:
    return lambda node, **_: kill_all_processes(node, check_alive=False, allow_graceful=False, wait=True)


def _without_agents(start_ray_process: Any) -> Callable[..., Any]:
    """Start the raylet without its agents for the dashboard and for runtime environments.

    The raylet would wait until both have imported Ray, and it aborts if that takes more than 15 s.
    """

    def start(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == "raylet":
            # The last value of a flag counts, and `undefok` names the flags that a release may lack.
            flags = [f"--{name}={value}" for name, value in _NO_AGENT_FLAGS.items()]
            command = [*command, *flags, "--undefok=" + ",".join(_NO_AGENT_FLAGS)]
        return start_ray_process(command, process_type, *args, **kwargs)

    return start


def _after_node_registers(get_node: Any) -> Callable[..., Any]:
    """Poll for the node often before calling `get_node`, which polls only once a second."""

    def wait_and_get_node(address: str, *args: Any, **kwargs: Any) -> Any:
        import ray

        from matrixrun.cell.processes import wait_until

        try:
            state = ray._private.state.GlobalState()
            state._initialize_global_state(ray._private.services._get_gcs_client_options(address))
            wait_until(lambda: bool(state.node_table()), _NODE_START_TIMEOUT)
        except Exception as error:
            logger.info("Cannot poll for Ray's node, so Ray may start more slowly: %r", error)
        return get_node(address, *args, **kwargs)

    return wait_and_get_node


NO_AUTOSCALER = Patch("ray._private.node:Node.start_monitor", _no_op)
# Ray starts its dashboard agent in the minimal form if dependencies seem missing. The second is older Ray's.
MINIMAL_AGENT = (
    Patch("ray._private.utils:get_dashboard_dependency_error", lambda original: ImportError),
    Patch("ray._private.utils:check_dashboard_dependencies_installed", lambda original: lambda: False),
)

# For the runner's private Ray, which only carries messages. Each speed patch saves up to a second.
EMBEDDED = (
    # Ray reads LOOPBACK_ENV on import, which a `sitecustomize` may have done earlier.
    Patch("ray._private.ray_constants:ENABLE_RAY_CLUSTER", lambda original: False, required=True),
    NO_AUTOSCALER,
    *MINIMAL_AGENT,  # The check of the agent's dependencies would import them.
    Patch("ray._private.services:start_ray_process", _without_agents),
    Patch("ray._private.node:Node.start_log_monitor", _no_op),
    Patch("ray._private.node:Node.kill_all_processes", _without_grace),
    Patch("ray._private.services:get_node", _after_node_registers),
    # The add-ons import pydantic, Starlette and Arrow, whose types no message holds.
    Patch("ray.util.serialization_addons:apply", _no_op),
)


def block_metadata_requests(ray: Any) -> None:
    """Stop Ray from requesting cloud metadata addresses, for the life of this process.

    Ray has no setting for this. Its dashboard process makes the requests even when the dashboard and usage
    statistics are turned off.
    """
    if not hasattr(ray, "init"):
        return  # The module is a user's own `ray.py`.
    version = tuple(map(int, re.findall(r"\d+", getattr(ray, "__version__", ""))[:2]))
    apply(Patch("ray._private.node:Node.start_api_server", _only_with_dashboard, required=True))
    # A Ray without a version number counts as the newest.
    package = next((name for since, name in _METADATA_PACKAGES if not version or version >= since), None)
    target = f"{package or 'ray._private'}.usage.usage_lib:get_cloud_from_metadata_requests"
    apply(Patch(target, lambda original: lambda: "unknown", required=package is not None))
    # A node that has the resource TPU asks for the TPU's type and name as it starts.
    if os.path.exists(f"{ray.__path__[0]}/_private/accelerators/tpu.py"):  # noqa: PTH110
        apply(Patch("ray._private.accelerators.tpu:_get_tpu_metadata", _no_op, required=True))


def apply(patch: Patch) -> None:
    """Apply a patch for the life of this process. Raise RuntimeError if a safety patch fails."""
    module, _, path = patch.target.partition(":")
    *parents, name = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, importlib.import_module(module))
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        if patch.required:
            raise RuntimeError(
                f"matrixrun cannot run this version of Ray safely, because it cannot patch {patch.target}"
                f" ({error}). Install a version of Ray that docs/versions.md lists."
            ) from error
        logger.info("Skipped the patch of %s: %s", patch.target, error)
        return
    setattr(owner, name, patch.replace(original))
    logger.debug("Patched %s", patch.target)
