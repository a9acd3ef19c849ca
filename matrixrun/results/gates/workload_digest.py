"""Hashes what a metric depends on, so that it is not compared with one of another workload."""

from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.cell import digest
from matrixrun.core.config import WorkloadConfig


def workload_digest(workload: WorkloadConfig) -> str:
    """Hash the rows' contents, and how they are sent. Stored baselines depend on every detail of it."""
    rows = [
        digest([row.prompt, row.messages, row.tokens, row.images, row.adapter, row.sampling])
        for batch in load_batches(workload)
        for row in batch.rows
    ]
    load = {name: value for name, value in (workload.raw.get("load") or {}).items() if value is not None}
    return digest([workload.task, workload.sampling, workload.phases, load, rows])
