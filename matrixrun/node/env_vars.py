"""The environment variables of a cell."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from matrixrun.cell import import_hook, ray_patches
from matrixrun.node.messages import NodeSetup

# What Ray gives its workers and jobs. A Ray inside the cell would take these for its own.
_OF_OUTER_RAY = (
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
_READ_AT_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ", "HOME")


def install_site(work: str) -> None:
    """A folder that makes this package importable in any interpreter, and nothing else that is beside it."""
    site = Path(work, "site")
    if not site.exists():
        site.mkdir()
        (site / "matrixrun").symlink_to(Path(__file__).parent.parent)
        (site / "sitecustomize.py").symlink_to(import_hook.__file__)


def base_variables(setup: NodeSetup, python: str) -> dict[str, str]:
    inherited = {name: value for name, value in setup.environ.items() if not name.startswith(_OF_OUTER_RAY)}
    return {
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        **inherited,
        **ray_patches.LOOPBACK_ENV,
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_ADDRESS": "local",
        "RAY_AUTH_MODE": "token",
        "PATH": search_path(setup, python),
        "PYTHONPATH": python_path(setup, (), {}),
    }


def search_path(setup: NodeSetup, python: str) -> str:
    """`python` in a command means the cell's interpreter."""
    return f"{python.rpartition('/')[0]}{os.pathsep}{setup.environ.get('PATH', os.defpath)}"


def python_path(setup: NodeSetup, paths: Iterable[str], env: Mapping[str, str]) -> str:
    inherited = env.get("PYTHONPATH", setup.environ.get("PYTHONPATH", "")).split(os.pathsep)
    # A server runs in a folder of its own, where a relative entry would mean something else.
    absolute = [str(Path(setup.cwd, entry)) for entry in inherited if entry]
    return os.pathsep.join(dict.fromkeys([f"{setup.work}/site", *paths, *absolute]))


def cache_variables(folder: str) -> dict[str, str]:
    """The compile caches. The model cache is left where it is, and so is shared."""
    return {
        "VLLM_CACHE_ROOT": f"{folder}/vllm",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "TRITON_CACHE_DIR": f"{folder}/triton",
        "FLASHINFER_WORKSPACE_BASE": f"{folder}/flashinfer",
    }


def port_variables(first: int) -> dict[str, str]:
    return {"MATRIXRUN_PORT": str(first), "MASTER_PORT": str(first + 9), "VLLM_PORT": str(first + 10)}


def read_at_start(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that take effect only in a new interpreter."""
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
