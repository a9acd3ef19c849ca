"""Warns when a cell's timings measured its own client more than its server."""

from matrixrun.cell.measurements import describe_slow_client
from matrixrun.core.plural import plural
from matrixrun.results.run import Run


def slow_client_warnings(run: Run) -> list[str]:
    slow = {
        record.cell.id: sentence
        for record in run.records.values()
        for attempt in record.attempts
        if (sentence := describe_slow_client(attempt.metrics))
    }
    if not slow:
        return []
    cell, sentence = next(iter(slow.items()))
    return [f"The timings of {plural(len(slow), 'cell')}, such as {cell}, are too high. {sentence}"]
