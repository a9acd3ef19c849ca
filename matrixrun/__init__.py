"""A test runner for LLM inference stacks. `load` is the way in: see docs/python-api.md."""

# Every cell's process imports this file, in an interpreter that may have none of matrixrun's dependencies.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from matrixrun.api import (
        Cause,
        Cell,
        CellResult,
        ConfigError,
        Plan,
        PlannedCell,
        RunError,
        RunResult,
        Selection,
        load,
    )

__version__ = "0.1.0"

# None of these may be a subpackage's name, such as `report`: importing that would replace it.
__all__ = [
    "Cause",
    "Cell",
    "CellResult",
    "ConfigError",
    "Plan",
    "PlannedCell",
    "RunError",
    "RunResult",
    "Selection",
    "load",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'matrixrun' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("matrixrun.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
