"""What every driver offers, and how one is found by its name."""

import functools
import importlib
import sys
from typing import Any

Config = dict[str, Any]
Metrics = dict[str, float]

ENTRY_POINTS = "matrixrun.drivers"

_BUILT_IN = {
    "python": "matrixrun.cell.drivers.python:Python",
    "pytest": "matrixrun.cell.drivers.pytest.driver:Pytest",
    "ray_data": "matrixrun.cell.drivers.ray_data.driver:RayData",
    "transformers": "matrixrun.cell.drivers.transformers.driver:Transformers",
    "vllm": "matrixrun.cell.drivers.vllm.offline:Vllm",
    "vllm_serve": "matrixrun.cell.drivers.vllm.serve:VllmServe",
}


class Skip(Exception):
    """The cell found out that it cannot run here. The message is the reason."""


class Failed(Exception):
    """A failure that needs no traceback: the log has its cause already, or `cause` has a Cause's fields."""

    def __init__(self, message: str, cause: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class BadDriver(Exception):
    """A name that gives no driver in this interpreter."""


class Driver:
    """How a cell is run. Only `preload` and `run` may import an engine: the rest also runs where none is."""

    def validate(self, config: Config) -> None:
        """Raise `rows.WorkloadError` for what this driver cannot do. Called before anything starts."""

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
    driver: Driver = (resolve(_BUILT_IN[name]) if name in _BUILT_IN else _installed(name))()
    return driver


@functools.cache
def _installed(name: str) -> type[Driver]:
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINTS)
    targets = {point.value: point for point in points if point.name == name}
    if not targets:
        known = ", ".join(sorted({"command", *_BUILT_IN, *points.names}))
        raise BadDriver(f"there is no driver named {name!r} for {sys.executable}; there are {known}")
    if len(targets) > 1:
        raise BadDriver(f"several packages offer a driver named {name!r}: {', '.join(sorted(targets))}")
    ((target, point),) = targets.items()
    try:
        found = point.load()
    except Exception as error:
        raise BadDriver(f"cannot load {target}: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Driver)):
        raise BadDriver(f"{target} is not a subclass of {__name__}.Driver")
    return found


def resolve(reference: str) -> Any:
    """The object that `module:name` names. The name may be dotted."""
    module, _, name = reference.partition(":")
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found
