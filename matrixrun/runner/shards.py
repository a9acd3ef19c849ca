"""Splits cells between machines that do not communicate.

The split depends only on the suites. History, hardware and installed versions differ between the machines,
which would then disagree, and a cell would run twice or not at all.
"""

import heapq
from collections.abc import Sequence

from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.matrix.baselines import connected_groups
from matrixrun.matrix.expand import Matrix
from matrixrun.scheduler.demand import compute_demand, estimate_seconds


def select_shard(matrix: Matrix, which: str) -> Matrix:
    """Return the cells of one shard. `which` is written like "2/4"."""
    number, count = map(int, which.split("/"))
    loads = [(0.0, 0, shard_number) for shard_number in range(1, count + 1)]
    selected: set[str] = set()
    # The longest group goes to the least loaded shard. Ties go by GPU count, which spreads wide cells evenly.
    for seconds, _, keys in sorted(map(_sort_key, _baseline_groups(matrix.cells)), reverse=True):
        load, cell_count, shard_number = loads[0]
        heapq.heapreplace(loads, (load + seconds, cell_count + len(keys), shard_number))
        if shard_number == number:
            selected.update(keys)
    return matrix.subset(selected, f"Shard {which} has {len(selected):,} of {len(matrix.cells):,} cells.")


def _baseline_groups(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Group each cell with its baselines, since it is judged against their stored answers and metrics."""
    by_key = {cell.key: cell for cell in cells}
    groups = connected_groups({key: cell.baselines for key, cell in by_key.items()})
    return [[by_key[key] for key in group] for group in groups]


def _sort_key(group: Sequence[Cell]) -> tuple[float, int, list[str]]:
    seconds = sum(sorted(estimate_seconds(CellConfig(cell.config)) for cell in group))
    return (
        seconds,
        sum(compute_demand(CellConfig(cell.config)).total_gpus for cell in group),
        sorted(cell.key for cell in group),
    )
