"""Sums up the metrics of a cell's attempts, for the history and the page."""

import math
from collections.abc import Sequence
from statistics import median

from matrixrun.core.attempt import Attempt
from matrixrun.results.verdict import without_superseded

# The node measures these for every attempt, so they do not make a cell one that measures something.
RESOURCE_METRICS = frozenset({"cpu_seconds", "peak_memory", "peak_gpu_memory"})
_MAX_METRICS = 64


def typical_metrics(attempts: Sequence[Attempt]) -> dict[str, float]:
    """Return the median of each finite metric over the passed attempts, without the use of resources."""
    values: dict[str, list[float]] = {}
    for attempt in without_superseded(attempts):
        if attempt.ending == "passed":
            for name, value in attempt.metrics.items():
                if name not in RESOURCE_METRICS and math.isfinite(value):
                    values.setdefault(name, []).append(value)
    return {name: float(f"{median(values[name]):.5g}") for name in list(values)[:_MAX_METRICS]}
