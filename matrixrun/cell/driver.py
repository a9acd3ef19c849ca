"""What every driver offers, and how one is found by its name."""

import importlib
from typing import Any

Config = dict[str, Any]
Metrics = dict[str, float]

_BUILT_IN = {
    "python": "matrixrun.cell.drivers.python:Python",
    "pytest": "matrixrun.cell.drivers.pytest:Pytest",
    "ray_data": "matrixrun.cell.drivers.ray_data:RayData",
    "transformers": "matrixrun.cell.drivers.transformers:Transformers",
    "vllm": "matrixrun.cell.drivers.vllm:Vllm",
    "vllm_serve": "matrixrun.cell.drivers.vllm_serve:VllmServe",
}


class Skip(Exception):
    """The cell found out that it cannot run here. The message is the reason."""


class Failed(Exception):
    """A failure that needs no traceback: the log has its cause already, or `cause` has a Cause's fields."""

    def __init__(self, message: str, cause: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class Driver:
    """How a cell is run. Only `preload` and `run` may import an engine: the rest also runs where none is."""

    def requires(self, config: Config) -> tuple[str, ...]:
        """The top-level modules that must be importable."""
        return ()

    def variables(self, config: Config) -> dict[str, str]:
        """Environment variables to set before any import. The config's `env` overrides them."""
        return {}

    def fetch_key(self, config: Config) -> str | None:
        """Equal for cells that download the same files. None if there is nothing to download."""
        return None

    def fetch(self, config: Config) -> None:
        """Download what `run` needs, without a GPU."""

    def preload(self, config: Config) -> None:
        """Import ahead, for forks of this process to `run` in. Leave CUDA untouched, and one thread.

        Only `driver`, `device` and `env` of the config hold for all of those forks.
        """

    def run(self, config: Config) -> Metrics:
        """Run the cell. Any exception but `Skip` is its failure."""
        raise NotImplementedError


class Plain(Driver):
    """Stands for `command`, which the node starts itself and which needs nothing."""


def driver_of(config: Config) -> Driver:
    name = config["driver"]
    if name == "command":
        return Plain()
    if name not in _BUILT_IN:
        raise ValueError(f"there is no driver named {name!r}; there are command, {', '.join(_BUILT_IN)}")
    driver: Driver = resolve(_BUILT_IN[name])()
    return driver


def resolve(reference: str) -> Any:
    """The object that `module:name` names. The name may be dotted."""
    module, _, name = reference.partition(":")
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found
