"""Says which cells shared an engine, and which of them failed only there."""

from collections import defaultdict
from collections.abc import Iterator

from matrixrun.core.plural import plural
from matrixrun.report.describe import JudgedCells
from matrixrun.results.run import CellRecord


def cells_by_engine(judged: JudgedCells) -> list[tuple[CellRecord, ...]]:
    """Return the cells of each engine that served several, in the order in which they used it."""
    engines: dict[tuple[str, int], dict[int, CellRecord]] = defaultdict(dict)
    for record, _ in judged:
        for use in filter(None, (attempt.shared_engine for attempt in record.attempts)):
            engines[use.cell, use.attempt][use.position] = record
    return [tuple(cells[n] for n in sorted(cells)) for cells in engines.values() if len(cells) > 1]


def shared_engine_warnings(judged: JudgedCells) -> Iterator[str]:
    failures = [
        (record, attempt.cause)
        for record, judgement in judged
        if judgement.verdict == "passed" and len(record.attempts) > 1
        for attempt in record.compared_attempts
        if attempt.cause and attempt.follows_other_cells
    ]
    if failures:
        record, cause = failures[0]
        yield (
            f"{plural(len(failures), 'cell')} failed on a shared engine and passed alone, so an earlier"
            f" workload may have harmed the engine. {record.cell.id} had: {cause}"
        )
