"""Loads and validates a workload without a run."""

import json
from pathlib import Path

from cell_runner import cell_config

from matrixrun.cell.workload.rows import load_batches, with_cwd
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.runner.validation import CellValidator


def batches_of(cwd=Path(), **workload):
    return load_batches(with_cwd(CellConfig(cell_config(workload=workload)), cwd).workload)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path.name


def validate(cwd=Path(), **changes):
    """Return the notices of a cell's validation, or raise ConfigError at the key that is at fault."""
    validator = CellValidator(cwd, lambda cell, key: key)
    config = cell_config(**{"model": {"id": "m"}, **changes})
    validator.validate_cell(Cell(suite="s", id="c", axes={}, config=config))
    return list(validator.notices)
