"""Parses a cell's `workload` into its rows and its checks."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matrixrun.cell.workload import scoring
from matrixrun.cell.workload.rows import Batch, Row, load_batches
from matrixrun.core.config import WorkloadConfig
from matrixrun.results.checks.settings import Checks, Structure, parse_checks, parse_structure


@dataclass(frozen=True)
class Workload:
    """What a cell sends to its model, and what the answers must satisfy."""

    batches: Sequence[Batch]
    checks: Checks
    structures: Mapping[int, Structure]  # By row number, for the rows that have `structured_outputs`.

    @property
    def rows(self) -> list[Row]:
        return [row for batch in self.batches for row in batch.rows]


def parse_workload(config: WorkloadConfig) -> Workload:
    """Read the rows and parse the checks. Raise WorkloadError for the first invalid value."""
    batches = load_batches(config)
    scoring.validate(config, batches)
    checks = parse_checks(config)
    return Workload(batches, checks, _parse_structures(batches))


def _parse_structures(batches: Sequence[Batch]) -> dict[int, Structure]:
    # Checking a schema is slow, and many rows share one.
    parse = functools.cache(lambda text: parse_structure(json.loads(text)))
    structures = {}
    for batch in batches:
        shared = parse(json.dumps(batch.sampling.get("structured_outputs")))
        for row in batch.rows:
            has_own = "structured_outputs" in row.sampling
            if structure := parse(json.dumps(row.sampling["structured_outputs"])) if has_own else shared:
                structures[row.number] = structure
    return structures
