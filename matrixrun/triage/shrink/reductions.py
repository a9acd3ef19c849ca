"""Lists the reductions that move a cell's settings toward their defaults, and applies them.

A reduction edits the suite and not the finished config, so that `${...}` and `adjust` are evaluated again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.workload.rows import load_batches, with_cwd
from matrixrun.config import keys
from matrixrun.config.layer import Layer, read_deletion, read_layer
from matrixrun.config.load import LoadedConfig
from matrixrun.config.source_value import SourceValue
from matrixrun.core.cell import Cell, Config, lookup
from matrixrun.core.config import CellConfig, WorkloadConfig
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.errors import ConfigError
from matrixrun.matrix.build import CellBuilder
from matrixrun.matrix.expand import find_point
from matrixrun.matrix.grid import AxisValue
from matrixrun.matrix.ids import format_term
from matrixrun.matrix.pytest_collection import AXIS
from matrixrun.matrix.suite_rules import SuiteRules
from matrixrun.runner.validation import CellValidator

_ORIGIN = "shrink"
_REDUCIBLE_PREFIXES = ("engine.", "ray_data.", "vars.", "env.", "parallel.", "workload.")
# These keys are never removed: without them an engine takes nearly all memory, the host's on a CPU.
MEMORY_KEYS = ("engine.kv_cache_memory_bytes", "engine.gpu_memory_utilization", "env.VLLM_CPU_KVCACHE_SPACE")


@dataclass(frozen=True)
class Reduction:
    key: str
    text: str  # the change, written as an override
    layer: Layer
    axis_value: AxisValue | None = None  # the new axis value, if the change moves along an axis


class CellReducer:
    """Rebuilds one cell of a suite with some reductions applied."""

    def __init__(self, loaded: LoadedConfig, cell: Cell, workarounds: Sequence[str]) -> None:
        self._grid, self._product, self._point = find_point(loaded, cell)
        self._loaded, self._rules = loaded, SuiteRules(self._grid.suite, loaded)
        self._device, self._workarounds = CellConfig(cell.config).device, workarounds
        self._cwd = loaded.repository.cwd
        self._validator = CellValidator(self._cwd, lambda cell, key: _ORIGIN)
        # A pytest test is not an axis value of the grid. Pinning it avoids collecting the tests again.
        self._pins = [_set_to(AXIS, test)] if (test := cell.value(AXIS)) else []

    def apply(self, reductions: Sequence[Reduction]) -> Cell | None:
        """Return the reduced cell with its workarounds applied and no rules, or None if it is invalid."""
        fixed = sum((reduction.layer for reduction in (*self._pins, *reductions)), self._grid.fixed)
        grid = replace(self._grid, exclude=(), fixed=fixed)
        # `${key}` falls back on the axis of that name, so a reduced axis must not keep its old value.
        reduced = {reduction.key: reduction.axis_value for reduction in reductions}
        point = [new for old in self._point if (new := reduced.get(old.name, old))]
        try:
            (cell,) = CellBuilder(grid, self._loaded, self._device, self._rules).build(point, self._product)
            self._validator.validate_cell(cell)
        except ConfigError:
            return None
        return replace(cell, config=cell.config_with(self._workarounds), rules=(), patches={})

    def reductions_from(self, cell: Cell) -> dict[str, list[Reduction]]:
        """Return the possible reductions of each setting, the largest first."""
        by_key = {key: list(self._reduce_key(key, value)) for key, value in _reducible_settings(cell).items()}
        config = with_cwd(CellConfig(cell.config), self._cwd)
        if simpler := driver_traits(config.driver).simpler_driver:
            by_key["driver"] = [_set_to("driver", simpler)]
        if driver_traits(config.driver).needs_model and (rows := _row_count(config.workload)) > 1:
            fewer = [_set_to("workload.rows", count) for count in dict.fromkeys((1, (rows + 1) // 2))]
            by_key["workload.rows"] = [*fewer, *by_key.get("workload.rows", ())]
        if models := list(self._along_axis("model", cell.value("model"))):
            by_key["model"] = models
        return {key: reductions for key, reductions in by_key.items() if key not in config.compare}

    def _reduce_key(self, key: str, value: Any) -> Iterator[Reduction]:
        if key.startswith("parallel."):
            yield from (_set_to(key, size) for size in (1, 2) if isinstance(value, Mapping) or size < value)
        elif key != "workload.rows" and standard_key(key) not in MEMORY_KEYS:
            yield Reduction(key, f"~{key}", read_deletion(key, _ORIGIN))
        yield from self._along_axis(key, value)

    def _along_axis(self, key: str, value: Any) -> Iterator[Reduction]:
        """Yield reductions to the axis's first value or to smaller ones, for a key that cannot be unset."""
        candidates = [candidate for axis in self._product.axes for candidate in axis if candidate.name == key]
        labels = [value, *(candidate.label for candidate in candidates)]
        if all(type(label) in (int, float) for label in labels):
            smaller = [candidate for candidate in candidates if candidate.label < value]
            smaller.sort(key=lambda candidate: candidate.label)
            candidates = [smaller[index] for index in (0, len(smaller) // 2, -1)] if smaller else []
        else:
            candidates = [candidate for candidate in candidates[:1] if candidate.label != value]
        yield from (Reduction(key, candidate.term, candidate.layer, candidate) for candidate in candidates)


def changed_settings(config: Config) -> dict[str, Any]:
    """Return the settings that differ from their defaults, by dotted key."""
    settings: dict[str, Any] = {}
    for key in keys.CELL_KEYS:
        value = lookup(config, key.stem)
        if key.default == {}:
            settings |= {f"{key.stem}.{name}": item for name, item in value.items()}
        elif value != key.default:
            settings[key.stem] = value
    return settings


def _reducible_settings(cell: Cell) -> dict[str, Any]:
    return {
        key: value
        for key, value in changed_settings(cell.config).items()
        # Checks and the scorer are kept, since removing one would hide the failure and leave its cause.
        if key.startswith(_REDUCIBLE_PREFIXES) and not key.startswith(("workload.checks.", "workload.score"))
    }


def _row_count(workload: WorkloadConfig) -> int:
    return workload.rows or max(len(batch.rows) for batch in load_batches(workload))


def _set_to(key: str, value: Any) -> Reduction:
    return Reduction(key, format_term(key, value), read_layer({key: SourceValue.from_json(value, _ORIGIN)}))
