"""The environment variables of a cell."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from matrixrun.cell import import_hook, ray_patches
from matrixrun.cell.driver import Driver
from matrixrun.node.devices.interface import GpuDevice
from matrixrun.node.messages import NodeSetup

# Ray sets these for its workers and jobs. They would misconfigure a second Ray inside the cell.
_OUTER_RAY_PREFIXES = (
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_",
    "RAY_JOB_",
    "RAY_RAYLET_",
    "RAY_LD_PRELOAD_ON_WORKERS",
    "RAY_worker_niceness",
    "SPT_NOENV",
    "PYTHONBREAKPOINT",
)
_STARTUP_PREFIXES = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ", "HOME")


def install_site(work: str) -> None:
    """Create a folder that makes matrixrun, but no package installed beside it, importable anywhere."""
    site = Path(work, "site")
    if not site.exists():
        site.mkdir()
        (site / "matrixrun").symlink_to(Path(__file__).parent.parent)
        (site / "sitecustomize.py").symlink_to(import_hook.__file__)


def base_variables(setup: NodeSetup, python: str) -> dict[str, str]:
    """Return the variables that every fork server starts with, and so every task."""
    inherited = {
        name: value for name, value in setup.environ.items() if not name.startswith(_OUTER_RAY_PREFIXES)
    }
    inherited.pop("VLLM_PORT", None)  # Concurrent cells would all start from the same port.
    return {
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        **inherited,
        **ray_patches.LOOPBACK_ENV,
        # Only a cell that spans nodes has a reason to listen beyond loopback, and `parts.py` then allows it.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_ADDRESS": "local",
        "RAY_AUTH_MODE": "token",
        "PATH": search_path(setup, python),
        "PYTHONPATH": python_path(setup, (), {}),
    }


def search_path(setup: NodeSetup, python: str) -> str:
    """Return a PATH on which `python` is the cell's interpreter."""
    return f"{python.rpartition('/')[0]}{os.pathsep}{setup.environ.get('PATH', os.defpath)}"


def python_path(setup: NodeSetup, paths: Iterable[str], env: Mapping[str, str]) -> str:
    """Return a PYTHONPATH of the site folder, then `paths`, then the inherited entries."""
    inherited = env.get("PYTHONPATH", setup.environ.get("PYTHONPATH", "")).split(os.pathsep)
    # A fork server runs in another folder, where a relative entry would mean something else.
    absolute = [str(Path(setup.cwd, entry)) for entry in inherited if entry]
    return os.pathsep.join(dict.fromkeys([f"{setup.work}/site", *paths, *absolute]))


def cache_variables(folder: str) -> dict[str, str]:
    """Point the compile caches into the folder. The model cache is not moved, so cells share it."""
    return {
        "VLLM_CACHE_ROOT": f"{folder}/vllm",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "TRITON_CACHE_DIR": f"{folder}/triton",
        "FLASHINFER_WORKSPACE_BASE": f"{folder}/flashinfer",
    }


def port_variables(first: int, traits: type[Driver]) -> dict[str, str]:
    """Name the part's ports.

    VLLM_PORT keeps the engines of concurrent cells apart. But vLLM then returns the same free port until
    one is bound, which breaks a user's code that asks for several, so only model cells get it.
    """
    variables = {"MATRIXRUN_PORT": str(first)}
    return {**variables, "VLLM_PORT": str(first + 10)} if traits.needs_model else variables


def gpu_variables(devices: Mapping[str, GpuDevice]) -> dict[str, str]:
    """Return the variables that make CUDA and the engine agree with NVML about the node's GPUs."""
    # GPUs are sized, locked and monitored by NVML's numbers. CUDA would put the fastest GPU first.
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if devices else {}
    if sizes := {id: size for id, device in devices.items() if (size := device.size_unknown_to_engines())}:
        variables["MATRIXRUN_GPU_SIZES"] = json.dumps(sizes)
    return variables


def startup_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that take effect only in a new interpreter."""
    return {name: value for name, value in env.items() if name.startswith(_STARTUP_PREFIXES)}
