"""Splits cells between machines that never talk to each other.

Only the suites decide. History, hardware and installed versions differ between the machines, which would
then disagree, and a cell would run twice or not at all.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from matrixrun.core.cell import Cell
from matrixrun.matrix.expand import Matrix
from matrixrun.plan.demand import demand_of, estimate_of


def shard(matrix: Matrix, which: str) -> Matrix:
    """`which` is spelt "2/4"."""
    number, count = map(int, which.split("/"))
    loads = [(0.0, 0, place) for place in range(1, count + 1)]
    own: set[str] = set()
    # Longest first, each to the shard that has least. Equally long ones go by width, and so spread evenly.
    for seconds, _, keys in sorted(map(_weighed, _families(matrix.cells)), reverse=True):
        load, size, place = loads[0]
        heapq.heapreplace(loads, (load + seconds, size + len(keys), place))
        if place == number:
            own.update(keys)
    return matrix.keeping(own, f"Shard {which} has {len(own):,} of {len(matrix.cells):,} cells.")


def _families(cells: Sequence[Cell]) -> list[list[Cell]]:
    """A cell is compared with the stored answers of its baseline, so they stay together."""
    baselines = {cell.key: cell.baseline for cell in cells if cell.baseline}
    families = defaultdict(list)
    for cell in cells:
        families[_root(cell.key, baselines)].append(cell)
    return list(families.values())


def _root(key: str, baselines: Mapping[str, str]) -> str:
    chain = [key]
    while (baseline := baselines.get(chain[-1])) and baseline not in chain:
        chain.append(baseline)
    return min(chain[chain.index(baseline) :]) if baseline else chain[-1]


def _weighed(family: Sequence[Cell]) -> tuple[float, int, list[str]]:
    seconds = sum(sorted(estimate_of(cell.config) for cell in family))
    return seconds, sum(demand_of(cell.config).gpus for cell in family), sorted(cell.key for cell in family)
