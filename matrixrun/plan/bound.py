"""A time that no schedule can beat: the largest of several, each of which ignores all but one resource."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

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
    cards = [gpu.memory for node in nodes for gpu in node.gpus]
    known = [card for card in cards if card is not None]
    # Taking every card for the largest can only lower the bound. A job that shares with none fills one.
    card = max(shareable(max(known, default=0), cluster), 1)
    cores, memory, widths, budgets = (defaultdict[int, list[float]](list) for _ in range(4))
    for job in jobs:
        demand, seconds = job.demand, job.estimate
        cores[cores_of(demand.cpus)].append(seconds)
        memory[demand.memory].append(seconds)
        if demand.gpus:
            budget = card if demand.gpu_memory is None else min(demand.gpu_memory, card)
            budgets[budget] += [seconds] * demand.gpus
            if 2 * budget > card:
                widths[demand.gpus].append(seconds)
    ranks = [seconds for estimates in budgets.values() for seconds in estimates]
    bounds = [
        *_bounds(cores, [cores_of(node.cpus) for node in nodes]),
        *_bounds(memory, [node.memory for node in nodes]),
        *_bounds(widths, [len(node.gpus) for node in nodes]),
        *_bounds(budgets, [card] * len(cards)),
        *_bounds({1: ranks}, [cluster.max_per_gpu] * len(cards)),
        *_by_card_size(jobs, known if len(known) == len(cards) else []),
    ]
    estimates = {job.estimate for job in jobs}
    return _round_up(max([*estimates, *bounds]), estimates)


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


def _by_card_size(jobs: Sequence[Job], cards: Sequence[int]) -> Iterator[float]:
    """With cards of several sizes: the bytes of all of them, and the jobs that only the larger ones hold."""
    sizes = sorted(set(cards))
    if len(sizes) < 2:
        return
    for too_small in (-1, *sizes[:-1]):
        able = [card for card in cards if card > too_small]
        smallest, taken, whole = min(able), 0.0, 0.0
        for job in jobs:
            demand = job.demand
            if demand.gpu_memory is None and demand.min_card > too_small:
                whole += demand.gpus * job.estimate
            elif demand.gpu_memory is not None and demand.gpu_memory > too_small:
                taken += demand.gpus * job.estimate * demand.gpu_memory
        yield whole / len(able)
        yield (taken + whole * smallest) / (sum(able) or 1)


def _round_up(bound: float, estimates: Iterable[float]) -> float:
    """Some best schedule ends at a sum of estimates, so at a multiple of whatever divides them all."""
    step = 0
    for estimate in estimates:
        if estimate % 1:
            return bound
        step = math.gcd(step, int(estimate))
    return float(math.ceil(bound / step * (1 - 1e-12)) * step) if step else bound
