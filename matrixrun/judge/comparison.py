"""Compares a cell's answers with those of its baseline."""

from pathlib import Path

from matrixrun.cause.cause import Cause
from matrixrun.cell import outputs
from matrixrun.core.events import CellCompared
from matrixrun.judge.run import CellRecord


def compare_cells(record: CellRecord, baseline: CellRecord | None, folder: Path) -> CellCompared:
    """Call once the cell has passed and its baseline, if the run has it, has finished."""
    key, wanted = record.cell.key, record.cell.baseline or ""
    last = baseline.attempts[-1] if baseline and baseline.attempts else None
    if not last or last.ending != "passed" or not last.out:
        cause = Cause(type="MissingBaseline", message=f"{wanted} gave no answers", kind="mismatch")
        return CellCompared(cell=key, baseline=wanted, cause=cause, judged=False)
    ours, theirs = (
        {answer.row: answer.text for answer in outputs.read(folder / (out or ""))}
        for out in (record.attempts[-1].out, last.out)
    )
    for row, text in theirs.items():
        if ours.get(row) != text:
            message = f"row {row}: expected {text!r}, found {ours.get(row)!r}"
            return CellCompared(
                cell=key, baseline=wanted, cause=Cause(type="Mismatch", message=message, kind="mismatch")
            )
    return CellCompared(cell=key, baseline=wanted)
