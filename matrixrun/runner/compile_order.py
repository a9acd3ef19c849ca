"""Orders the cells that share a GPU so that each distinct compilation starts early."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from matrixrun.cell.compile_ids import CompileIds, compile_ids
from matrixrun.cell.driver import driver_traits
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.scheduler.job import Job


def compile_each_config_early(jobs: Mapping[str, Job], cells: Mapping[str, Cell]) -> dict[str, Job]:
    """Move to the front one cell of each group that compiles the same code.

    The rest of a group does not wait for that cell: compiling takes one core, so it is faster to let them
    compile too. But a group whose turn comes later then finds its code in the cache.
    """
    groups: dict[CompileIds, list[Job]] = defaultdict(list)
    for job in jobs.values():
        cell = cells[job.key]
        config = CellConfig(cell.config)
        if (
            job.demand.gpu_memory
            and driver_traits(config.driver).needs_model
            and config.compile_cache != "private"
        ):
            groups[compile_ids(cell.suite, config)].append(job)
    # Larger cells keep their place in the schedule, since each would delay many small ones.
    smallest = min((group[0].demand.gpu_bytes for group in groups.values()), default=0)
    promoted = [
        min(group, key=lambda job: job.rank or 0)
        for group in groups.values()
        if len(group) > 1 and group[0].demand.gpus == 1 and group[0].demand.gpu_bytes <= 1.5 * smallest
    ]
    return {
        **jobs,
        **{job.key: dataclasses.replace(job, rank=(job.rank or 0) - len(jobs)) for job in promoted},
    }
