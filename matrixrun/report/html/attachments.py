"""Reads the parts of a cell's files that the page embeds: log excerpts, stack dumps and answers."""

from pathlib import Path
from typing import Any

from matrixrun.cell import outputs
from matrixrun.core.attempt import Attempt
from matrixrun.core.masking import Secrets
from matrixrun.report.log_excerpt import lines_around, read_excerpt, resolve_in_folder
from matrixrun.report.text import clean_text, shorten
from matrixrun.results.run import CellRecord

_BYTE_BUDGET = 4 * 2**20
_MAX_FILES = 1000
_MAX_LOG, _MIN_LOG, _PASSED_LOG = 16 * 1024, 4 * 1024, 2 * 1024
_MAX_ANSWERS, _MAX_ANSWER_LENGTH, _MAX_OUTPUTS_BYTES = 20, 600, 16 * 2**20


class EvidenceReader:
    """Reads files within a size budget. Call it for the worst cells first: later ones may get only links."""

    def __init__(self, folder: Path, cells_with_cause: int, secrets: Secrets) -> None:
        self._folder = folder
        self._secrets = secrets
        self._log_limit = max(min(_MAX_LOG, _BYTE_BUDGET // max(cells_with_cause, 1)), _MIN_LOG)
        self._bytes_left, self._files_left = _BYTE_BUDGET, _MAX_FILES

    def read_attempt(self, attempt: Attempt) -> dict[str, Any]:
        data: dict[str, Any] = {}
        if attempt.log and self._reserve_file():
            line = attempt.cause.line if attempt.cause else None
            limit = self._log_limit if attempt.cause else _PASSED_LOG
            first, lines = lines_around(self._folder, attempt.log, line, limit)
            self._bytes_left -= sum(map(len, lines)) + 3 * len(lines)
            data["excerpt"] = {"first": first, "lines": lines, "cause": line} if lines else None
        if attempt.stacks and self._reserve_file():
            data["dump"] = read_excerpt(self._folder, attempt.stacks, None, self._log_limit)
            self._bytes_left -= len(data["dump"])
        return data

    def read_answers(self, record: CellRecord, baseline: CellRecord | None) -> dict[str, Any] | None:
        """Return rows of [number, the cell's text, the baseline's text], with differing rows first."""
        if not (actual := self._read_texts(record)):
            return None
        expected = self._read_texts(baseline) if baseline else {}
        numbers = sorted({*actual, *expected}, key=lambda row: (actual.get(row) == expected.get(row), row))
        rows = [
            [row, *map(self._display_text, (actual.get(row), expected.get(row)))]
            for row in numbers[:_MAX_ANSWERS]
        ]
        self._bytes_left -= len(str(rows))
        return {"rows": rows, "total": len(numbers), "compared": bool(expected)}

    def _read_texts(self, record: CellRecord) -> dict[int, str]:
        if not (record.attempts and (out := record.attempts[-1].out) and self._reserve_file()):
            return {}
        try:
            path = resolve_in_folder(self._folder, f"{out}/{outputs.FILE}")
            small = path.stat().st_size <= _MAX_OUTPUTS_BYTES
            return {answer.row: answer.text for answer in outputs.read(path.parent)} if small else {}
        except (OSError, ValueError):
            return {}

    def _display_text(self, text: str | None) -> str | None:
        return text and clean_text(shorten(self._secrets.mask(text), _MAX_ANSWER_LENGTH))

    def _reserve_file(self) -> bool:
        self._files_left -= 1
        return self._bytes_left > 0 and self._files_left >= 0
