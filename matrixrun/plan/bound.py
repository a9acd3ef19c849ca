"""A time that no schedule can beat: the largest of several, each of which ignores all but one resource."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.job import Job, cores_of
from matrixrun.plan.ledger import shareable

# The estimates of the jobs that take each amount of one resource.
_Load = Mapping[int, list[float]]
_MOST_UNITS = 12
# Beyond this many jobs in a load, one more round is too small a part of the whole to look for.
_MOST_FOR_ROUNDS = 4096


def lower_bound(jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> float:
    """Every job must fit some node."""
    if not jobs:
        return 0.0
    cores: dict[int, list[float]] = defaultdict(list)
    memory: dict[int, list[float]] = defaultdict(list)
    for job in jobs:
        cores[cores_of(job.demand.cpus)].append(job.estimate)
        memory[job.demand.memory].append(job.estimate)
    estimates = {job.estimate for job in jobs}
    bounds = [
        *_bounds(cores, [cores_of(node.cpus) for node in nodes]),
        *_bounds(memory, [node.memory for node in nodes]),
        *_by_card_size([job for job in jobs if job.demand.gpus], nodes, cluster),
    ]
    return _round_up(max([*estimates, *bounds]), estimates)


def _by_card_size(jobs: list[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> Iterator[float]:
    """For each size of card, the bounds of the jobs that no smaller one holds."""
    cards = [[math.inf if gpu.memory is None else gpu.memory for gpu in node.gpus] for node in nodes]
    sizes = sorted({card for node in cards for card in node})
    # Taking every card for the largest can only lower the bound. A slot of unknown size holds one job.
    room = max(shareable(int(max((size for size in sizes if size < math.inf), default=0)), cluster), 1)
    for size in sizes:
        able = [[card for card in node if card >= size] for node in cards]
        yield from _on_gpus(jobs, [len(node) for node in able], room, cluster)
        if size < sizes[-1] < math.inf:
            budgets = [size if job.demand.gpu_memory is None else job.demand.gpu_memory for job in jobs]
            taken = sum(
                job.estimate * job.demand.gpus * budget for job, budget in zip(jobs, budgets, strict=True)
            )
            yield taken / (sum(map(sum, able)) or 1)
        jobs = [job for job in jobs if job.demand.gpu_bytes > size] if size < sizes[-1] else []


def _on_gpus(jobs: list[Job], gpus: list[int], room: int, cluster: ClusterSettings) -> Iterator[float]:
    """`gpus` counts each node's, and the budgets on one GPU may add up to `room`."""
    widths: dict[int, list[float]] = defaultdict(list)
    budgets: dict[int, list[float]] = defaultdict(list)
    for job in jobs:
        demand = job.demand
        budget = room if demand.gpu_memory is None or demand.gpu_memory > room else demand.gpu_memory
        budgets[budget] += [job.estimate] * demand.gpus
        if 2 * budget > room:
            widths[demand.gpus].append(job.estimate)
    yield from _bounds(widths, gpus)
    yield from _bounds(budgets, [room] * sum(gpus))
    yield from _bounds({1: list(chain.from_iterable(budgets.values()))}, [cluster.max_per_gpu] * sum(gpus))


def _bounds(load: _Load, bins: Sequence[int]) -> Iterator[float]:
    """Bounds for jobs that each take an amount from one bin, such as the cores of a node."""
    seconds = {amount: math.fsum(estimates) for amount, estimates in load.items() if amount and estimates}
    if not seconds:
        return
    amounts, sizes = sorted(seconds), Counter(bins)
    largest, usable = max(sizes), sum(count for size, count in sizes.items() if size >= amounts[0])
    few = sum(map(len, load.values())) <= _MOST_FOR_ROUNDS
    most = _MOST_UNITS if few or len(amounts) <= _MOST_UNITS else 1
    # Counted in whole units, jobs lose their remainders, but so do the bins: no 8 GPUs hold three jobs of 3.
    for unit in {math.gcd(*amounts), *amounts[:: math.ceil(len(amounts) / most)], amounts[-1]}:
        places = sum(size // unit * count for size, count in sizes.items())
        yield sum(amount // unit * total for amount, total in seconds.items()) / places
        if 2 * unit <= largest < 2 * amounts[-1]:
            shares = (_share(amount, unit, largest) * total for amount, total in seconds.items())
            yield sum(shares) / usable
        if few:
            yield _by_rounds([each for amount in amounts if amount >= unit for each in load[amount]], places)


def _share(amount: int, unit: int, size: int) -> float:
    """A job's part of a bin, such that no jobs that fit together have more than all of it.

    A job of over half a bin is charged for all but the units that still fit beside it.
    """
    if 2 * amount > size:
        return 1 - (size - amount) // unit / (size // unit)
    return amount // unit / (size // unit)


def _by_rounds(estimates: list[float], places: int) -> float:
    """Of the `n * places + 1` longest jobs, some `n + 1` run one after another."""
    estimates.sort(reverse=True)
    lasts = range(0, len(estimates), places)
    return max(math.fsum(estimates[last - n : last + 1]) for n, last in enumerate(lasts[:64]))


def _round_up(bound: float, estimates: Iterable[float]) -> float:
    """Some best schedule ends at a sum of estimates, so at a multiple of whatever divides them all."""
    step = 0
    for estimate in estimates:
        if estimate % 1:
            return bound
        step = math.gcd(step, int(estimate))
    return float(math.ceil(bound / step * (1 - 1e-12)) * step) if step else bound
