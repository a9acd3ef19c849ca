"""What the page holds of a cell's files: the log at its cause, stacks, and answers."""

from pathlib import Path
from typing import Any

from matrixrun.cell import outputs
from matrixrun.core.attempt import Attempt
from matrixrun.core.masking import Secrets
from matrixrun.judge.run import CellRecord
from matrixrun.report.excerpt import excerpt, file_of, lines_around
from matrixrun.report.text import clean, shorten

_ROOM = 4 * 2**20
_MOST_FILES = 1000
_LOG, _LEAST_LOG, _PASSED_LOG = 16 * 1024, 4 * 1024, 2 * 1024
_MOST_ANSWERS, _LONGEST_ANSWER, _LARGEST_OUTPUTS = 20, 600, 16 * 2**20


class Evidence:
    """Ask for the worst cells first: when the room is spent, the rest get only links to their files."""

    def __init__(self, folder: Path, troubled: int, secrets: Secrets) -> None:
        self._folder = folder
        self._secrets = secrets
        self._log = max(min(_LOG, _ROOM // max(troubled, 1)), _LEAST_LOG)
        self._room, self._files = _ROOM, _MOST_FILES

    def of_attempt(self, attempt: Attempt) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if attempt.log and self._may_read():
            line = attempt.cause.line if attempt.cause else None
            limit = self._log if attempt.cause else _PASSED_LOG
            first, lines = lines_around(self._folder, attempt.log, line, limit)
            self._room -= sum(map(len, lines)) + 3 * len(lines)
            found["excerpt"] = {"first": first, "lines": lines, "cause": line} if lines else None
        if attempt.stacks and self._may_read():
            found["dump"] = excerpt(self._folder, attempt.stacks, None, self._log)
            self._room -= len(found["dump"])
        return found

    def answers(self, record: CellRecord, baseline: CellRecord | None) -> dict[str, Any] | None:
        """Rows of a number, the cell's text and the baseline's. Those that differ come first."""
        if not (ours := self._answers(record)):
            return None
        theirs = self._answers(baseline) if baseline else {}
        numbers = sorted({*ours, *theirs}, key=lambda row: (ours.get(row) == theirs.get(row), row))
        rows = [[row, *map(self._shown, (ours.get(row), theirs.get(row)))] for row in numbers[:_MOST_ANSWERS]]
        self._room -= len(str(rows))
        return {"rows": rows, "total": len(numbers), "compared": bool(theirs)}

    def _answers(self, record: CellRecord) -> dict[int, str]:
        if not (record.attempts and (out := record.attempts[-1].out) and self._may_read()):
            return {}
        try:
            path = file_of(self._folder, f"{out}/{outputs.FILE}")
            small = path.stat().st_size <= _LARGEST_OUTPUTS
            return {answer.row: answer.text for answer in outputs.read(path.parent)} if small else {}
        except (OSError, ValueError):
            return {}

    def _shown(self, text: str | None) -> str | None:
        return text and clean(shorten(self._secrets.mask(text), _LONGEST_ANSWER))

    def _may_read(self) -> bool:
        self._files -= 1
        return self._room > 0 and self._files >= 0
