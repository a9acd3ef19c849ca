"""Writes and reads `prompts.jsonl`, which holds what each row asked and expected, for the reports.

A report cannot load the rows itself: their file may have changed since the run, or be on another machine.
"""

import json
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.config import WorkloadConfig
from matrixrun.core.files import atomic_write
from matrixrun.core.masking import Masker

FILE = "prompts.jsonl"
FORMAT = 1
_MAX_ROWS, _KEPT_AT_EACH_END = 10_000, 200


class Prompt(NamedTuple):
    text: str
    expected: str = ""
    turn: int = 1


def write(out: Path, workload: WorkloadConfig, masker: Masker) -> None:
    """Store the workload's first rows. Raise WorkloadError if it is invalid, or OSError."""
    rows = chain.from_iterable(batch.rows for batch in load_batches(workload))
    with atomic_write(out / FILE, sole_writer=True) as file:
        for row in islice(rows, _MAX_ROWS):
            # A secret that has been cut can no longer be found, so the text is masked first.
            prompt, expected = (
                _cut(masker.mask_text(text)) for text in (row.question(), row.describe_expected())
            )
            stored = {
                "format": FORMAT,
                "row": row.number,
                "prompt": prompt,
                "expected": expected,
                "turn": row.turn,
            }
            file.write(json.dumps(stored).encode() + b"\n")


def read(path: Path) -> dict[int, Prompt]:
    """Return the prompts by row number. Raise OSError, or ValueError for damage or another format."""
    prompts = {}
    with path.open("rb") as file:
        for number, line in enumerate(islice(file, _MAX_ROWS), 1):
            match json.loads(line):
                case {
                    "format": 1,
                    "row": int(row),
                    "prompt": str(text),
                    "expected": str(expected),
                    "turn": int(turn),
                }:
                    prompts[row] = Prompt(text, expected, turn)
                case _:
                    raise ValueError(f"line {number} is not a prompt of format {FORMAT}")
    return prompts


def _cut(text: str) -> str:
    """Cut the middle, since the question of a long prompt may come first or last."""
    return min(text, f"{text[:_KEPT_AT_EACH_END]} ... {text[-_KEPT_AT_EACH_END:]}", key=len)
