"""What an engine measured during a workload, and the metrics that follow from it."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from matrixrun.cell import counters
from matrixrun.cell.driver import Metrics

LAG_INTERVAL = 0.01  # The seconds for which the client sets the timer that shows its lag.
_PERCENTILES = (50, 90, 99)
# The client is the bottleneck if it lags by more than both this many seconds and this part of a median.
_MIN_LAG = 0.002
_MAX_LAG_SHARE = 0.05


@dataclass(frozen=True, kw_only=True, slots=True)
class Timing:
    """The times of one successful request, in seconds from when it was sent."""

    latency: float  # To the last event of the answer.
    ttft: float | None = None  # To the first event with a token. None if the answer was not streamed.
    gaps: Sequence[float] = ()  # Between the events with a token.
    tpot: float | None = None  # None for an answer of one token.


@dataclass(kw_only=True)
class Measurements:
    """What one replica measured. Only a workload with a load has timings."""

    counters: Mapping[str, float] = field(default_factory=dict)
    tokens: int | None = None  # The tokens for throughput. None if a server did not count them.
    seconds: float = 0.0  # The time for which requests were being sent and answered.
    timings: list[Timing] = field(default_factory=list)
    failures: int = 0
    lags: list[float] = field(default_factory=list)  # How late the client's own timer fired, each time.


def to_metrics(replicas: Sequence[Measurements]) -> Metrics:
    """Return the metrics of a cell. Its replicas run at the same time, and their requests are pooled."""
    metrics = counters.with_rates(counters.add(replica.counters for replica in replicas))
    seconds = max(replica.seconds for replica in replicas)
    if all(replica.tokens is not None for replica in replicas):
        metrics["tokens_per_second"] = round(sum(replica.tokens or 0 for replica in replicas) / seconds, 3)
    if not (timings := [timing for replica in replicas for timing in replica.timings]):
        return metrics
    failures = sum(replica.failures for replica in replicas)
    return {
        **metrics,
        **_distribution("ttft", (timing.ttft for timing in timings)),
        **_distribution("tpot", (timing.tpot for timing in timings)),
        **_distribution("itl", (gap for timing in timings for gap in timing.gaps)),
        **_distribution("latency", (timing.latency for timing in timings)),
        "requests_per_second": round(len(timings) / seconds, 6),
        "failed_requests": failures,
        "error_rate": failures / (failures + len(timings)),
        "client_lag": round(max(_mean_wait(replica.lags) for replica in replicas), 6),
    }


def describe_slow_client(metrics: Mapping[str, float]) -> str | None:
    """Return a sentence if the client lagged enough to distort the timings."""
    name = "ttft_p50" if "ttft_p50" in metrics else "latency_p50"
    if not metrics.get("client_lag", 0) > max(_MIN_LAG, _MAX_LAG_SHARE * metrics.get(name, math.inf)):
        return None
    return (
        f"The client was the bottleneck: it saw events {metrics['client_lag'] * 1000:.1f} ms late on average,"
        f" against a {name} of {metrics[name] * 1000:.1f} ms. Give it a free core, or lower the load."
    )


def _mean_wait(lags: Sequence[float]) -> float:
    """Return how long an event that arrives at a random time waits for the client.

    The timer does not fire during a stall, so a plain mean would count a long stall only once.
    """
    total = sum(lag + LAG_INTERVAL for lag in lags)
    return sum(lag * (lag / 2 + LAG_INTERVAL) for lag in lags) / total if total else 0.0


def _distribution(name: str, samples: Iterable[float | None]) -> Metrics:
    if not (values := [sample for sample in samples if sample is not None]):
        return {}
    # The inclusive method interpolates as numpy does. It needs two values.
    cuts = statistics.quantiles(values * 2 if len(values) == 1 else values, n=100, method="inclusive")
    figures = {"mean": statistics.fmean(values), **{f"p{rank}": cuts[rank - 1] for rank in _PERCENTILES}}
    return {f"{name}_{figure}": round(value, 6) for figure, value in figures.items()}
