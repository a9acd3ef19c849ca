"""Parses `workload.load`, and computes when its requests are due."""

import itertools
import math
import random
from dataclasses import dataclass

from matrixrun.cell.mistakes import WorkloadError, whole
from matrixrun.core.config import WorkloadConfig

_KEYS = ("concurrency", "rate", "warmup", "keep_prefix_cache")
_DEFAULT_WARMUP = 4


@dataclass(frozen=True, kw_only=True)
class Load:
    """How requests are sent to one server."""

    concurrency: int | None  # The most requests in flight.
    rate: float | None  # Arrivals a second. Without it, a request leaves as soon as `concurrency` allows.
    warmup: int  # The requests that are sent first and not measured.
    keep_prefix_cache: bool

    def arrivals(self, count: int) -> list[float]:
        """Return each request's seconds from the start: a Poisson process that ends at count / rate."""
        if self.rate is None:
            return [0.0] * count
        draw = random.Random(0).random
        times = list(itertools.accumulate(-math.log(1 - draw()) for _ in range(count)))
        return [time * count / self.rate / times[-1] for time in times]


def parse_load(workload: WorkloadConfig, replicas: int) -> Load | None:
    """Return each replica's share of the load, or None if the workload has none."""
    if not (values := {name: value for name, value in workload.load.items() if value is not None}):
        return None
    for name in values:
        if name not in _KEYS:
            raise WorkloadError(f"workload.load.{name}", f"a load has no key {name!r}", name, _KEYS)
    concurrency, rate = values.get("concurrency"), values.get("rate")
    if concurrency is None and rate is None:
        raise WorkloadError(f"workload.load.{next(iter(values))}", "a load needs a concurrency or a rate")
    if concurrency is not None and whole("workload.load.concurrency", "it", concurrency) % replicas:
        problem = f"{concurrency} requests cannot be divided evenly among {replicas} replicas"
        raise WorkloadError("workload.load.concurrency", problem)
    if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
        raise WorkloadError("workload.load.rate", f"it must be requests a second, above 0, not {rate!r}")
    if not isinstance(keep := values.get("keep_prefix_cache", False), bool):
        raise WorkloadError("workload.load.keep_prefix_cache", f"it must be true or false, not {keep!r}")
    concurrency = concurrency and concurrency // replicas
    return Load(
        concurrency=concurrency,
        rate=rate and rate / replicas,
        warmup=whole("workload.load.warmup", "it", values.get("warmup", concurrency or _DEFAULT_WARMUP), 0),
        keep_prefix_cache=keep,
    )
