"""Says which cells are likely to compile the same code.

These digests only choose what an attempt is seeded with. A wrong guess costs time, and gives no stale code.
"""

from dataclasses import dataclass

from matrixrun.cell.driver import driver_traits
from matrixrun.core.cell import digest
from matrixrun.core.config import CellConfig

# These do not change what an engine compiles.
_NOT_COMPILED = ("seed", "gpu_memory_utilization", "kv_cache_memory_bytes")


@dataclass(frozen=True)
class CompileIds:
    kind: str = ""  # Cells with a model share files with each other, and the others only within a driver.
    family: str = ""
    config: str = ""


def compile_ids(suite: str, config: CellConfig) -> CompileIds:
    if not driver_traits(config.driver).needs_model:
        what = [
            config.raw[key] for key in ("command", "function", "pytest", "vars", "env", "engine", "parallel")
        ]
        return CompileIds(config.driver, digest(suite)[:8], digest(what)[:12])
    engine = {name: value for name, value in config.engine.items() if name not in _NOT_COMPILED}
    what = [config.driver, engine, config.parallel.raw, config.env, config.workload.task]
    return CompileIds("model", digest(config.model.id)[:8], digest(what)[:12])
