"""A lower bound on the makespan: the largest of several bounds that each consider one resource."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from matrixrun.core import gpu_types
from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.allocations import shareable
from matrixrun.scheduler.job import Job, to_microcores

# Maps an amount of one resource to the estimates of the jobs that take that amount.
_Load = Mapping[int, list[float]]
_MAX_UNITS = 12  # How many of a load's amounts are tried as the unit of counting.
# With more jobs than this, one extra round is too small a part of the makespan to look for.
_MAX_JOBS_FOR_ROUNDS = 4096


def lower_bound(jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> float:
    """Return a time before which no schedule of these jobs can end. Every job must fit the nodes."""
    if not jobs:
        return 0.0
    node_bounds: list[float] = []
    if any(job.demand.nodes > 1 or job.demand.other_roles for job in jobs):
        node_bounds += _node_count_bounds(jobs, nodes)
        # Parts that need not start together can only end sooner, so the bounds for them hold too.
        jobs = [Job(job.key, part, job.estimate) for job in jobs for part in job.demand.parts]
    cores: dict[int, list[float]] = defaultdict(list)
    memory: dict[int, list[float]] = defaultdict(list)
    for job in jobs:
        cores[to_microcores(job.demand.cpus)].append(job.estimate)
        memory[job.demand.memory].append(job.estimate)
    estimates = {job.estimate for job in jobs}
    bounds = [
        *node_bounds,
        *_bin_bounds(cores, [to_microcores(node.cpus) for node in nodes]),
        *_bin_bounds(memory, [node.memory for node in nodes]),
        *_card_size_bounds([job for job in jobs if job.demand.gpus], nodes, cluster),
        *_gpu_type_bounds(jobs, nodes, cluster),
    ]
    return _round_up(max([*estimates, *bounds]), estimates)


def _node_count_bounds(jobs: Sequence[Job], nodes: Sequence[Node]) -> Iterator[float]:
    """Yield bounds from the parts that take over half of any node's GPUs, and so never meet on a node."""
    half = max(len(node.gpus) for node in nodes) / 2
    by_node_count: dict[int, list[float]] = defaultdict(list)
    for job in jobs:
        count = sum(part.gpu_memory is None and part.gpus > half for part in job.demand.parts)
        by_node_count[count].append(job.estimate)
    return _bin_bounds(by_node_count, [len(nodes)])


def _gpu_type_bounds(jobs: Sequence[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> Iterator[float]:
    """For each type of GPU, yield the bounds of the jobs that ask for it, on the nodes that have it."""
    for gpu_type in {job.demand.gpu_type for job in jobs} - {None}:
        typed = [node for node in nodes if gpu_types.matches(gpu_type, node.gpu_types)]
        yield from _card_size_bounds([job for job in jobs if job.demand.gpu_type == gpu_type], typed, cluster)


def _card_size_bounds(jobs: list[Job], nodes: Sequence[Node], cluster: ClusterSettings) -> Iterator[float]:
    """For each size of card, yield the bounds of the jobs that fit on no smaller card."""
    cards = [[math.inf if gpu.memory is None else gpu.memory for gpu in node.gpus] for node in nodes]
    sizes = sorted({card for node in cards for card in node})
    # Treating every card as the largest can only lower the bound. A GPU of unknown size holds one job.
    capacity = max(shareable(int(max((size for size in sizes if size < math.inf), default=0)), cluster), 1)
    for size in sizes:
        large_enough = [[card for card in node if card >= size] for node in cards]
        yield from _gpu_bounds(jobs, [len(node) for node in large_enough], capacity, cluster)
        if size < sizes[-1] < math.inf:
            budgets = [size if job.demand.gpu_memory is None else job.demand.gpu_memory for job in jobs]
            byte_seconds = sum(
                job.estimate * job.demand.gpus * budget for job, budget in zip(jobs, budgets, strict=True)
            )
            yield byte_seconds / (sum(map(sum, large_enough)) or 1)
        jobs = [job for job in jobs if job.demand.gpu_bytes > size] if size < sizes[-1] else []


def _gpu_bounds(
    jobs: list[Job], node_gpus: list[int], capacity: int, cluster: ClusterSettings
) -> Iterator[float]:
    """Yield bounds from GPU counts, GPU memory and `max_per_gpu`. `capacity` is one GPU's shareable bytes."""
    by_gpu_count: dict[int, list[float]] = defaultdict(list)
    budgets: dict[int, list[float]] = defaultdict(list)
    for job in jobs:
        demand = job.demand
        budget = capacity if demand.gpu_memory is None or demand.gpu_memory > capacity else demand.gpu_memory
        budgets[budget] += [job.estimate] * demand.gpus
        if 2 * budget > capacity:
            by_gpu_count[demand.gpus].append(job.estimate)
    yield from _bin_bounds(by_gpu_count, node_gpus)
    yield from _bin_bounds(budgets, [capacity] * sum(node_gpus))
    yield from _bin_bounds(
        {1: list(chain.from_iterable(budgets.values()))}, [cluster.max_per_gpu] * sum(node_gpus)
    )


def _bin_bounds(load: _Load, bins: Sequence[int]) -> Iterator[float]:
    """Yield bounds for jobs that each take an amount from one bin, such as the cores of a node."""
    seconds = {amount: math.fsum(estimates) for amount, estimates in load.items() if amount and estimates}
    if not seconds:
        return
    amounts, sizes = sorted(seconds), Counter(bins)
    largest, usable = max(sizes), sum(count for size, count in sizes.items() if size >= amounts[0])
    has_few_jobs = sum(map(len, load.values())) <= _MAX_JOBS_FOR_ROUNDS
    unit_count = _MAX_UNITS if has_few_jobs or len(amounts) <= _MAX_UNITS else 1
    # Counting in whole units drops the remainders of jobs and bins alike: 8 GPUs hold only two jobs of 3.
    for unit in {math.gcd(*amounts), *amounts[:: math.ceil(len(amounts) / unit_count)], amounts[-1]}:
        slots = sum(size // unit * count for size, count in sizes.items())
        yield sum(amount // unit * total for amount, total in seconds.items()) / slots
        if 2 * unit <= largest < 2 * amounts[-1]:
            shares = (_bin_share(amount, unit, largest) * total for amount, total in seconds.items())
            yield sum(shares) / usable
        if has_few_jobs:
            estimates = [estimate for amount in amounts if amount >= unit for estimate in load[amount]]
            yield _rounds_bound(estimates, slots)


def _bin_share(amount: int, unit: int, size: int) -> float:
    """Return a job's share of a bin, such that the shares of jobs that fit together add up to at most 1.

    A job that takes over half a bin is charged for all but the units that still fit beside it.
    """
    if 2 * amount > size:
        return 1 - (size - amount) // unit / (size // unit)
    return amount // unit / (size // unit)


def _rounds_bound(estimates: list[float], slots: int) -> float:
    """Return the bound from rounds: of the `n * slots + 1` longest jobs, some `n + 1` run in sequence."""
    estimates.sort(reverse=True)
    round_starts = range(0, len(estimates), slots)
    return max(math.fsum(estimates[last - n : last + 1]) for n, last in enumerate(round_starts[:64]))


def _round_up(bound: float, estimates: Iterable[float]) -> float:
    """Round up to a multiple of the estimates' GCD, since an optimal schedule ends at a sum of estimates."""
    step = 0
    for estimate in estimates:
        if estimate % 1:
            return bound
        step = math.gcd(step, int(estimate))
    return float(math.ceil(bound / step * (1 - 1e-12)) * step) if step else bound
