"""Computes ids that are equal for cells that are likely to compile the same code.

The ids only choose what an attempt's cache is seeded with. A wrong guess costs time, and gives no stale code.
"""

from dataclasses import dataclass

from matrixrun.cell.driver import driver_traits
from matrixrun.core.cell import digest
from matrixrun.core.config import CellConfig

# These engine arguments do not change what an engine compiles.
_RUNTIME_ARGUMENTS = ("seed", "gpu_memory_utilization", "kv_cache_memory_bytes")


@dataclass(frozen=True)
class CompileIds:
    """Three ids of a cell, from the broadest to the most specific."""

    kind: str = ""  # "model", or the name of a driver without one. Only cells of one kind share files.
    family: str = ""  # A digest of the model's id, or of the suite's name if there is no model.
    config: str = ""  # A digest of the settings that can change what is compiled.


def compile_ids(suite: str, config: CellConfig) -> CompileIds:
    if not driver_traits(config.driver).needs_model:
        keys = ("command", "function", "pytest", "vars", "env", "engine", "parallel")
        inputs = [config.raw[key] for key in keys]
        return CompileIds(config.driver, digest(suite)[:8], digest(inputs)[:12])
    engine = {name: value for name, value in config.engine.items() if name not in _RUNTIME_ARGUMENTS}
    inputs = [config.driver, engine, config.parallel.raw, config.env, config.workload.task]
    inputs += [config.server.command] if config.server.command else []
    return CompileIds("model", digest(config.model.id)[:8], digest(inputs)[:12])
