"""Parses a cell's `workload` into its rows and its checks."""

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
    structures: Mapping[int, Structure]  # The `structured_outputs` of each phase, by its number.

    @property
    def rows(self) -> list[Row]:
        return [row for batch in self.batches for row in batch.rows]


def parse_workload(config: WorkloadConfig) -> Workload:
    """Read the rows and parse the checks. Raise WorkloadError for the first invalid value."""
    batches = load_batches(config)
    scoring.validate(config, batches)
    checks = parse_checks(config)
    samplings = {batch.phase: batch.sampling for batch in batches}
    return Workload(batches, checks, {phase: parse_structure(values) for phase, values in samplings.items()})
