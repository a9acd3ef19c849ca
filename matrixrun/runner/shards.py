"""Splits cells between machines that do not communicate.

The split depends only on the suites. History, hardware and installed versions differ between the machines,
which would then disagree, and a cell would run twice or not at all.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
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
    """Group each cell with its baseline, since it is compared with the baseline's stored answers."""
    baselines = {cell.key: cell.baseline for cell in cells if cell.baseline}
    groups = defaultdict(list)
    for cell in cells:
        groups[_root_baseline(cell.key, baselines)].append(cell)
    return list(groups.values())


def _root_baseline(key: str, baselines: Mapping[str, str]) -> str:
    """Follow the baselines from this cell to the last one. In a cycle, return the smallest key."""
    chain = [key]
    while (baseline := baselines.get(chain[-1])) and baseline not in chain:
        chain.append(baseline)
    return min(chain[chain.index(baseline) :]) if baseline else chain[-1]


def _sort_key(group: Sequence[Cell]) -> tuple[float, int, list[str]]:
    seconds = sum(sorted(estimate_seconds(CellConfig(cell.config)) for cell in group))
    return (
        seconds,
        sum(compute_demand(CellConfig(cell.config)).gpus for cell in group),
        sorted(cell.key for cell in group),
    )
