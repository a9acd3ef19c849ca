"""One-sided statistical tests, of whether a change is more than noise."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, pvariance, stdev

_MAX_EXACT_ROWS = 400
_POWER = 0.8


def sign_flip_p(differences: Iterable[int]) -> float:
    """Return the chance of a sum this high, if each difference were as likely to have the other sign.

    On differences of 1 and -1 this is McNemar's exact test.
    """
    changed = [difference for difference in differences if difference]
    if len(changed) > _MAX_EXACT_ROWS:
        spread = math.sqrt(sum(difference**2 for difference in changed))
        return NormalDist().cdf((math.gcd(*changed) - sum(changed)) / spread)
    sizes = tuple(sorted(Counter(map(abs, changed)).items()))
    observed = sum(difference for difference in changed if difference > 0)
    return math.fsum(chance for total, chance in _chances_of_sums(sizes).items() if total >= observed)


def paired_t_p(differences: Sequence[float]) -> float:
    """Return the chance of a mean this high by Student's t-test, if the true mean were 0."""
    count = len(differences)
    return _t_p(fmean(differences), stdev(differences) / math.sqrt(count), count - 1)


def unpaired_t_p(own: Sequence[float], other: Sequence[float]) -> float:
    """Return the chance of a mean this far above the other's by Student's t-test, if both were the same.

    The sides are taken to be equally noisy, so one of them may be a single value.
    """
    degrees = len(own) + len(other) - 2
    variance = sum(len(side) * pvariance(side) for side in (own, other)) / degrees
    error = math.sqrt(variance * (1 / len(own) + 1 / len(other)))
    return _t_p(fmean(own) - fmean(other), error, degrees)


def smallest_drop(rows: int, flip_rate: float, level: float) -> float:
    """Return the least drop in accuracy that a paired test at this level finds 4 times in 5."""
    z = NormalDist().inv_cdf(1 - level) + NormalDist().inv_cdf(_POWER)
    # The drop d solves d = z * sqrt((flip_rate + d) / rows).
    scale = z**2 / rows
    return (scale + math.sqrt(scale**2 + 4 * scale * flip_rate)) / 2


@functools.lru_cache(maxsize=256)
def _chances_of_sums(sizes: tuple[tuple[int, int], ...]) -> dict[int, float]:
    """Return the distribution of the sum of the positive differences. `sizes` has each size and its count."""
    chances = {0: 1.0}
    for size, count in sizes:
        binomial = [math.comb(count, positive) / 2**count for positive in range(count + 1)]
        combined: dict[int, float] = {}
        for total, chance in chances.items():
            for positive, own_chance in enumerate(binomial):
                key = total + positive * size
                combined[key] = combined.get(key, 0.0) + chance * own_chance
        chances = combined
    return chances


def _t_p(difference: float, standard_error: float, degrees: int) -> float:
    if standard_error == 0:
        return 0.0 if difference > 0 else 1.0
    return _t_tail(difference / standard_error, degrees)


def _t_tail(t: float, degrees: int) -> float:
    """Return P(T > t), by the finite series that whole degrees of freedom have."""
    angle = math.atan(t / math.sqrt(degrees))
    is_odd = degrees % 2
    term, series = math.cos(angle) if is_odd else 1.0, 0.0
    for power in range(is_odd, degrees - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = 2 / math.pi * (angle + math.sin(angle) * series) if is_odd else math.sin(angle) * series
    return (1 - within) / 2
