"""Reads the parts of a cell's files that the page embeds: log excerpts, stack dumps and answers."""

from pathlib import Path
from typing import Any

from matrixrun.cell import outputs
from matrixrun.core.attempt import Attempt
from matrixrun.core.config import CellConfig
from matrixrun.core.masking import Secrets
from matrixrun.report.html.answers import answer_table
from matrixrun.report.log_excerpt import lines_around, read_excerpt, resolve_in_folder
from matrixrun.report.text import printable
from matrixrun.results.checks import prompts
from matrixrun.results.checks.comparison import Answers, find_baseline_attempt, index_answers
from matrixrun.results.checks.settings import COMPARISON_CHECKS, Checks, parse_checks
from matrixrun.results.run import CellRecord
from matrixrun.results.verdict import Judgement

_BYTE_BUDGET = 4 * 2**20
_MAX_FILES = 1000
_MAX_LOG, _MIN_LOG, _PASSED_LOG = 16 * 1024, 4 * 1024, 2 * 1024
_MAX_OUTPUTS_BYTES = 16 * 2**20


class EvidenceReader:
    """Reads files within a size budget. Call it for the worst cells first: later ones may get only links."""

    def __init__(self, folder: Path, cells_with_cause: int, secrets: Secrets) -> None:
        self._folder = folder
        self._secrets = secrets
        self._log_limit = max(min(_MAX_LOG, _BYTE_BUDGET // max(cells_with_cause, 1)), _MIN_LOG)
        self._bytes_left, self._files_left = _BYTE_BUDGET, _MAX_FILES

    def read_files(self, attempt: Attempt, log: str | None, stacks: str | None) -> dict[str, Any]:
        """Read the log and the stacks of one of the attempt's parts."""
        data: dict[str, Any] = {}
        if log and self._reserve_file():
            cause = attempt.cause if log == attempt.log else None
            line = cause.line if cause else None
            first, lines = lines_around(self._folder, log, line, self._log_limit if cause else _PASSED_LOG)
            self._bytes_left -= sum(map(len, lines)) + 3 * len(lines)
            data["excerpt"] = {"first": first, "lines": lines, "cause": line} if lines else None
        if stacks and self._reserve_file():
            data["dump"] = read_excerpt(self._folder, stacks, None, self._log_limit)
            self._bytes_left -= len(data["dump"])
        return data

    def read_answers(
        self, record: CellRecord, judgement: Judgement, baseline: CellRecord | None
    ) -> dict[str, Any] | None:
        """Return the answers of the attempt that decided the verdict, and those it was compared with."""
        attempt = judgement.attempt or next(reversed(record.attempts), None)
        if not (attempt and (own := self._read_outputs(attempt))):
            return None
        other = find_baseline_attempt(baseline.attempts, attempt.round) if baseline else None
        # An attempt that failed may have stopped halfway, and a comparison does not use its answers.
        expected = self._read_outputs(other) if other and other.ending == "passed" else {}
        checks = _comparison_checks(record, attempt) if expected else Checks()
        table = answer_table(own, expected, self._read_prompts(attempt), checks, self._secrets)
        self._bytes_left -= len(str(table))
        return table | {"file": printable(f"{attempt.out}/{outputs.FILE}")}

    def _read_outputs(self, attempt: Attempt) -> Answers:
        if not (attempt.out and self._reserve_file()):
            return {}
        try:
            path = resolve_in_folder(self._folder, f"{attempt.out}/{outputs.FILE}")
            answers = outputs.read(path.parent) if path.stat().st_size <= _MAX_OUTPUTS_BYTES else []
        except (OSError, ValueError):
            return {}
        return index_answers(answers)

    def _read_prompts(self, attempt: Attempt) -> dict[int, prompts.Prompt]:
        try:
            return prompts.read(resolve_in_folder(self._folder, f"{attempt.out}/{prompts.FILE}"))
        except (OSError, ValueError, RecursionError):
            return {}

    def _reserve_file(self) -> bool:
        self._files_left -= 1
        return self._bytes_left > 0 and self._files_left >= 0


def _comparison_checks(record: CellRecord, attempt: Attempt) -> Checks:
    """Parse only the checks that a comparison reads. Another may be invalid once its secrets are masked."""
    config = CellConfig(record.cell.config_with(attempt.workarounds))
    checks = {name: value for name, value in config.workload.checks.items() if name in COMPARISON_CHECKS}
    return parse_checks(config.with_value("workload.checks", checks).workload)
