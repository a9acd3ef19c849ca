"""The steps that lead from a cell toward the defaults, and the cell after some of them.

A step is made in the suite, not in the finished config, so that `${...}` and `adjust` follow it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matrixrun.cell.driver import driver_of
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.rows import batches_of
from matrixrun.config import keys
from matrixrun.config.layer import Layer, deletion, read_layer
from matrixrun.config.load import Request
from matrixrun.config.node import Node
from matrixrun.core.cell import Cell, Config, has_model, lookup
from matrixrun.core.errors import ConfigError
from matrixrun.judge.checks import validate
from matrixrun.matrix.build import Builder
from matrixrun.matrix.collect import AXIS
from matrixrun.matrix.grid import Step, grids
from matrixrun.matrix.ids import cell_id, term
from matrixrun.matrix.rulebook import Rulebook

_WHERE = "shrink"
_DESCRIBE_THE_TEST = ("engine.", "ray_data.", "vars.", "env.", "parallel.", "workload.")
_ON_VLLM = ("ray_data", "vllm_serve")
# Without these an engine takes nearly all of the memory, which on a CPU is everyone's.
BOUND_MEMORY = ("engine.kv_cache_memory_bytes", "engine.gpu_memory_utilization", "env.VLLM_CPU_KVCACHE_SPACE")


@dataclass(frozen=True)
class Move:
    key: str
    text: str
    layer: Layer
    step: Step | None = None


class Variations:
    def __init__(self, request: Request, cell: Cell, workarounds: Sequence[str]) -> None:
        source = next(source for source in request.sources if source.name == cell.suite)
        self._request, self._rulebook = request, Rulebook(source, request)
        self._device, self._workarounds = cell.config["device"], workarounds
        ids = (cell.id, cell_id({name: term(name, v) for name, v in cell.axes.items() if name != AXIS}))
        # A test of pytest's is no step of the grid. Pinned, it is not collected again.
        self._pins = [_to(AXIS, test)] if (test := cell.value(AXIS)) else []
        self._grid, self._product, self._steps = next(
            (grid, product, steps)
            for grid in grids(source, request)
            for product in grid.products
            for steps in product
            if cell_id({step.name: step.term for step in steps}) in ids
        )

    def after(self, moves: Sequence[Move]) -> Cell | None:
        """None if no driver could run it. Its rules are gone, and its workarounds are in its config."""
        fixed = sum((move.layer for move in (*self._pins, *moves)), self._grid.fixed)
        grid = replace(self._grid, exclude=(), fixed=fixed)
        # `${key}` falls back on the axis of that name, so an axis that has moved must not keep its value.
        moved = {move.key: move.step for move in moves}
        steps = [step for each in self._steps if (step := moved.get(each.name, each))]
        try:
            (cell,) = Builder(grid, self._request, self._device, self._rulebook).cells(steps, self._product)
        except ConfigError:
            return None
        if has_model(cell.config) and not _is_runnable(cell.config):
            return None
        return replace(cell, config=cell.config_with(self._workarounds), rules=(), patches={})

    def moves_from(self, cell: Cell) -> dict[str, list[Move]]:
        """For each setting, where it could go: the furthest first."""
        found = {key: list(self._moves(key, value)) for key, value in _movable(cell).items()}
        if cell.config["driver"] in _ON_VLLM:
            found["driver"] = [_to("driver", "vllm")]
        if has_model(cell.config) and (rows := _rows_of(cell.config)) > 1:
            fewer = [_to("workload.rows", count) for count in dict.fromkeys((1, (rows + 1) // 2))]
            found["workload.rows"] = [*fewer, *found.get("workload.rows", ())]
        if models := list(self._along_axis("model", cell.value("model"))):
            found["model"] = models
        return {key: moves for key, moves in found.items() if key not in cell.config["compare"]}

    def _moves(self, key: str, value: Any) -> Iterator[Move]:
        if key.startswith("parallel."):
            yield from (_to(key, size) for size in (1, 2) if isinstance(value, Mapping) or size < value)
        elif key != "workload.rows" and key not in BOUND_MEMORY:
            yield Move(key, f"~{key}", deletion(key, _WHERE))
        yield from self._along_axis(key, value)

    def _along_axis(self, key: str, value: Any) -> Iterator[Move]:
        """Where the suite cannot do without a key, its default is the axis's first or smallest value."""
        steps: list[Step] = [step for axis in self._product.axes for step in axis if step.name == key]
        if steps and all(type(each) in (int, float) for each in (value, *(step.label for step in steps))):
            smaller = sorted((step for step in steps if step.label < value), key=lambda step: step.label)
            steps = [smaller[place] for place in (0, len(smaller) // 2, -1)] if smaller else []
        else:
            steps = [step for step in steps[:1] if step.label != value]
        yield from (Move(key, step.term, step.layer, step) for step in steps)


def settings_of(config: Config) -> dict[str, Any]:
    """What differs from the defaults, by dotted key."""
    found: dict[str, Any] = {}
    for key in keys.CELL_KEYS:
        value = lookup(config, key.stem)
        if key.default == {}:
            found |= {f"{key.stem}.{name}": each for name, each in value.items()}
        elif value != key.default:
            found[key.stem] = value
    return found


def _movable(cell: Cell) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings_of(cell.config).items()
        # A check is how a failure shows, not why it happens.
        if key.startswith(_DESCRIBE_THE_TEST) and not key.startswith("workload.checks.")
    }


def _is_runnable(config: Config) -> bool:
    try:
        driver_of(dict(config)).validate(dict(config))
    except WorkloadError:
        return False
    return validate(config) is None


def _rows_of(config: Config) -> int:
    return config["workload"]["rows"] or max(len(batch.rows) for batch in batches_of(config["workload"]))


def _to(key: str, value: Any) -> Move:
    return Move(key, term(key, value), read_layer({key: Node.of(value, _WHERE)}))
