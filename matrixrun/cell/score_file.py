"""Writes and reads `scores.jsonl`: a line with the attempt's `Scores`, then a line for each distinct row.

Each row's line has its texts, so that a report needs neither the data nor the scorer.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from matrixrun.cell import json_lines
from matrixrun.core.scores import Scores

FILE = "scores.jsonl"
FORMAT = 1

_Line = TypeVar("_Line", "Scores", "ScoredRow")


@dataclass(frozen=True, kw_only=True)
class ScoredRow:
    """A distinct row, with the result of all its answers."""

    row: int  # The number of its first copy.
    prompt: str
    expected: str
    answer: str  # Its best answer if the row is right, or else its worst.
    share: float  # The share of its answers that are right.

    @property
    def right(self) -> bool:
        return is_right(self.share)


def is_right(share: float) -> bool:
    return share > 0.5


def write(out: Path, scored: Sequence[ScoredRow], *, rows: str, scorer: str, sampling: str) -> float:
    """Store the rows' results, and return the accuracy."""
    scores = Scores.of([row.right for row in scored], rows=rows, scorer=scorer, sampling=sampling)
    with (out / FILE).open("w") as file:
        file.write(json.dumps({"format": FORMAT, **vars(scores)}) + "\n")
        file.writelines(json.dumps(vars(row)) + "\n" for row in scored)
    return math.fsum(row.share for row in scored) / len(scored)


def read_scores(out: Path) -> Scores:
    """Read only the first line. Raise OSError, or ValueError for damage or another format."""
    with (out / FILE).open("rb") as file:
        stored = json.loads(file.readline())
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{FILE} is not of format {FORMAT}")
    return _build(Scores, stored)


def read_rows(out: Path, positions: Iterable[int]) -> dict[int, ScoredRow]:
    """Return the rows at these positions of `Scores.results`. Raise OSError, or ValueError for damage."""
    wanted = set(positions)
    with (out / FILE).open("rb") as file:
        lines = enumerate(islice(file, 1, max(wanted, default=-1) + 2))
        return {at: _build(ScoredRow, json.loads(line)) for at, line in lines if at in wanted}


def _build(line_type: type[_Line], stored: Any) -> _Line:
    try:
        line = line_type(**{field.name: stored[field.name] for field in fields(line_type)})
    except (KeyError, TypeError) as error:
        raise ValueError(f"{FILE} has a line that lacks a field: {error}") from None
    json_lines.check_fields(line)
    return line
