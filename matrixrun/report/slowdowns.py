"""Warns of the fast paths that a run could not take: once for each reason, with what it cost."""

from collections import defaultdict

from matrixrun.core.attempt import Attempt, Slowdown
from matrixrun.report.text import format_duration, plural
from matrixrun.results.run import Run


def slowdown_warnings(run: Run) -> list[str]:
    costs: dict[tuple[str, str], list[float]] = defaultdict(list)
    for record in run.records.values():
        for attempt in record.attempts:
            for slowdown in attempt.slowdowns:
                costs[slowdown.path, slowdown.reason].append(_cost(slowdown, attempt))
    return [_warning(path, reason, seconds) for (path, reason), seconds in costs.items()]


def _cost(slowdown: Slowdown, attempt: Attempt) -> float:
    """An engine does not report its time spent compiling, so its whole time to load stands in for that."""
    if slowdown.seconds is not None:
        return slowdown.seconds
    return attempt.metrics.get("load_seconds", attempt.seconds)


def _warning(path: str, reason: str, seconds: list[float]) -> str:
    attempts, total = plural(len(seconds), "attempt"), format_duration(sum(seconds))
    if path == "warm_start":
        return f"{attempts} started cold, which cost at least {total} of imports: {reason}"
    return f"The compile cache failed for {attempts}, which cost up to {total} of compiling: {reason}"
