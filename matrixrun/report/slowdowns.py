"""Warns when attempts could not use a warm start or the compile cache, with the reason and the time lost."""

from collections import defaultdict

from matrixrun.core.attempt import Attempt, Slowdown
from matrixrun.core.plural import plural
from matrixrun.report.text import format_duration
from matrixrun.results.run import Run


def slowdown_warnings(run: Run) -> list[str]:
    costs: dict[tuple[str, str], list[float]] = defaultdict(list)
    for record in run.records.values():
        for attempt in record.attempts:
            for slowdown in attempt.slowdowns:
                costs[slowdown.path, slowdown.reason].append(_seconds_lost(slowdown, attempt))
    return [_format_warning(path, reason, seconds) for (path, reason), seconds in costs.items()]


def _seconds_lost(slowdown: Slowdown, attempt: Attempt) -> float:
    """Return the seconds lost. An engine does not report its compile time, so its load time is used."""
    if slowdown.seconds is not None:
        return slowdown.seconds
    return attempt.metrics.get("load_seconds", attempt.seconds)


def _format_warning(path: str, reason: str, seconds: list[float]) -> str:
    attempts, total = plural(len(seconds), "attempt"), format_duration(sum(seconds))
    if path == "warm_start":
        return f"{attempts} started cold, which cost at least {total} of imports: {reason}"
    return f"The compile cache failed for {attempts}, which cost up to {total} of compiling: {reason}"
