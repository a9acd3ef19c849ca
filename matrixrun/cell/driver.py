"""The base class of every driver, and the registry that finds a driver by its name."""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from matrixrun.core.config import CellConfig
from matrixrun.core.roles import Role, program_driver, roles_of

Config = dict[str, Any]
Metrics = dict[str, float]
# vLLM's default batch limits differ between its `LLM` class, its API server and a bare engine.
MemoryModel = Literal["vllm_llm", "vllm_api_server", "vllm_engine", "torch"]

ENTRY_POINTS = "matrixrun.drivers"

# A driver's module is imported only when a cell uses it.
BUILT_IN = {
    "vllm": "matrixrun.cell.drivers.vllm.offline:Vllm",
    "ray_data": "matrixrun.cell.drivers.ray_data.driver:RayData",
    "vllm_serve": "matrixrun.cell.drivers.vllm.serve:VllmServe",
    "openai": "matrixrun.cell.drivers.openai.driver:OpenAI",
    "transformers": "matrixrun.cell.drivers.transformers.driver:Transformers",
    "python": "matrixrun.cell.drivers.python:Python",
    "pytest": "matrixrun.cell.drivers.pytest.driver:Pytest",
    "command": "matrixrun.cell.drivers.command:Command",
}
# The driver that the shared fork server imports. That server runs the cells that have nothing to preload.
SHARED_SERVER_DRIVER = "python"


class Skip(Exception):
    """Raised by a cell that cannot run here. The message is the reason."""


class Failed(Exception):
    """A failure that needs no traceback, because its cause is in the log or is given as a Cause's fields."""

    def __init__(self, message: str, cause: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class BadDriver(Exception):
    """Raised when no driver of the given name can be loaded in this interpreter."""


class Driver:
    """Runs a cell. The class attributes are its traits, which the rest of matrixrun reads.

    Only `preload` and `run` may import an engine. The other methods also run where none is installed.
    """

    # Whether the cell sends a workload to a model. If not, it is given no GPU unless it asks for one.
    needs_model: ClassVar[bool] = True
    # A dotted key that every cell of this driver must set.
    required_key: ClassVar[str | None] = None
    # The expected seconds of a cell with no history and no `estimate`, before the time to load its weights.
    default_estimate: ClassVar[float] = 60.0
    # Whether the cell may run in a fork of a process that has called `preload`.
    supports_warm_start: ClassVar[bool] = True
    # The phases in which a warm start can be the cause of a failure, so that the retry starts cold.
    warm_start_phases: ClassVar[tuple[str, ...]] = ("start", "load")
    # Whether the model runs on one device only, so that cells with tp, pp or dp above 1 are skipped.
    single_device: ClassVar[bool] = False
    # Whether the engine uses up any GPU budget, so that its peak does not show how much it needs.
    fills_gpu_budget: ClassVar[bool] = False
    # Which formulas estimate the engine's memory.
    memory_model: ClassVar[MemoryModel] = "vllm_llm"
    # The weight files that the engine reads, by preference. If empty, they follow vLLM's `load_format`.
    weight_patterns: ClassVar[tuple[str, ...]] = ()
    # The name of a simpler driver of the same engine, which `matrixrun shrink` tries in place of this one.
    simpler_driver: ClassVar[str | None] = None
    # Whether a script that calls `vllm.LLM` reproduces the cell. If so, `matrixrun shrink` writes one.
    has_repro_script: ClassVar[bool] = False
    # Whether the node starts the config's `command` in place of calling `run`.
    runs_command: ClassVar[bool] = False
    # Whether a cell without `pytest.test` expands into one cell for each test that pytest collects.
    collects_tests: ClassVar[bool] = False
    # What the engine does beyond one answer for each row: `n`, `prompt_logprobs` and `row_sampling`.
    # `load`, `lm_eval` and `server` mean that it reads `workload.load`, `workload.lm_eval` and `server`.
    # `nodes` and `roles` mean that it can run in several parts, under `parallel.nodes` and `roles`.
    # `share_engine` means that its `reuse_engine` prepares a running engine for another cell.
    supports: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def loads_model(cls, config: CellConfig) -> bool:
        """Return whether the model is loaded inside this cell, and so needs GPUs or memory there."""
        return cls.needs_model

    @classmethod
    def roles(cls, config: CellConfig) -> Sequence[Role]:
        """Return the cell's roles. In each part, the other methods get the config of that part's role."""
        return roles_of(config)

    @classmethod
    def why_refused(cls, config: CellConfig) -> str | None:
        """Return why the engine would refuse this combination of values. Planning then skips the cell."""
        return None

    def validate(self, config: Config) -> None:
        """Raise `mistakes.WorkloadError` for what this driver cannot do. Called before anything starts."""

    def requires(self, config: Config) -> tuple[str, ...]:
        """Return the top-level modules that must be importable."""
        return ()

    def variables(self, config: Config) -> dict[str, str]:
        """Return environment variables to set before any import. The config's `env` overrides them."""
        return {}

    def fetch_key(self, config: Config) -> str | None:
        """Return a key that is equal for cells that download the same files, or None for no download."""
        return None

    def fetch(self, config: Config) -> None:
        """Download what `run` needs, without a GPU."""

    def preload(self, config: Config) -> None:
        """Import modules in a fork server. This must not initialise CUDA or leave a thread running.

        The forks have only the config's `driver`, `device` and `env` in common.
        """

    def run(self, config: Config) -> Metrics:
        """Run the cell. Any exception but `Skip` fails it."""
        raise NotImplementedError


def driver_of(config: Mapping[str, Any]) -> Driver:
    """Create the driver that a config names, or raise `BadDriver`."""
    return _load_class(config["driver"])()


@functools.cache
def driver_traits(name: str) -> type[Driver]:
    """Return the class whose attributes are this driver's traits.

    A driver that cannot be loaded has the default traits, so that a stored run opens without its drivers.
    A new run is refused instead, when its cells are validated.
    """
    try:
        return _load_class(name)
    except BadDriver:
        return Driver


def loads_model(config: CellConfig) -> bool:
    return driver_traits(config.driver).loads_model(config)


def driver_names() -> set[str]:
    """Return the names of the built-in drivers and of those that installed packages offer."""
    return {*BUILT_IN, *(point.name for point in _entry_points())}


def implied_driver(config: Mapping[str, Any]) -> str:
    """Return the name of the driver for a config that sets none."""
    if driver := program_driver(config):
        return driver
    roles = config.get("roles")
    if roles and isinstance(roles, dict):
        drivers = [program_driver(role) if isinstance(role, dict) else None for role in roles.values()]
        if all(drivers):
            return str(drivers[0])
    pytest = config.get("pytest", {})
    return "pytest" if pytest.get("tests") or pytest.get("test") else "vllm"


def resolve(reference: str) -> Any:
    """Import and return the object that `module:name` refers to. The name may be dotted."""
    module, _, name = reference.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


@functools.cache
def _entry_points() -> Any:
    from importlib.metadata import entry_points  # Slow to import, and built-in drivers do not need it.

    return entry_points(group=ENTRY_POINTS)


@functools.cache
def _load_class(name: str) -> type[Driver]:
    if name in BUILT_IN:
        built_in: type[Driver] = resolve(BUILT_IN[name])
        return built_in
    targets = {point.value: point for point in _entry_points() if point.name == name}
    if not targets:
        known = ", ".join(sorted(driver_names()))
        raise BadDriver(f"there is no driver named {name!r} for {sys.executable}; there are {known}")
    if len(targets) > 1:
        raise BadDriver(f"several packages offer a driver named {name!r}: {', '.join(sorted(targets))}")
    ((target, point),) = targets.items()
    try:
        loaded = point.load()
    except Exception as error:
        raise BadDriver(f"cannot load {target}: {type(error).__name__}: {error}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, Driver)):
        raise BadDriver(f"{target} is not a subclass of {__name__}.Driver")
    return loaded
