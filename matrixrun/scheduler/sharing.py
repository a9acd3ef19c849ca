"""Estimates how much time `resources.gpu_memory=auto` would save cells that take their GPUs whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from matrixrun.cell.driver import loads_model
from matrixrun.core.accelerators import accelerator
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import auto_budget, needs_whole_gpus, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.schedule import schedule

KEY, VALUE = "resources.gpu_memory", "auto"
# A smaller saving is not worth a line, and cells that share a GPU slow each other down a little.
_MIN_SAVED_SHARE = 0.25
_MIN_SAVED_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class Saving:
    """A run's makespan in seconds, without and with GPU sharing."""

    cells: int  # How many cells would get a budget.
    makespan: float
    shared_makespan: float


def takes_whole_gpus(config: CellConfig) -> bool:
    """Whether this is a model on GPUs for which the suite sets no budget."""
    can_share = config.device != "cpu" and accelerator(config.device).is_monitored
    return loads_model(config) and can_share and config.resources.gpu_memory is None


def estimate_saving(
    jobs: Sequence[tuple[Job, CellConfig]],
    nodes: Sequence[Node],
    cluster: ClusterSettings,
    makespan: float | None = None,
) -> Saving | None:
    """Schedule the jobs with `auto` budgets, and return the saving if it is large.

    Every job must fit some node. Pass `makespan` if the jobs have already been scheduled without budgets.
    """
    shared = [_with_budget(job, config, nodes) for job, config in jobs]
    cells = sum(after is not before for after, (before, _) in zip(shared, jobs, strict=True))
    if not cells:
        return None
    if makespan is None:
        makespan = schedule([job for job, _ in jobs], nodes, cluster).makespan
    shared_makespan = schedule(shared, nodes, cluster).makespan
    if makespan - shared_makespan < max(makespan * _MIN_SAVED_SHARE, _MIN_SAVED_SECONDS):
        return None
    return Saving(cells=cells, makespan=makespan, shared_makespan=shared_makespan)


def _with_budget(job: Job, config: CellConfig, nodes: Sequence[Node]) -> Job:
    """Return the job with an `auto` budget, or the same object if it gets none."""
    if config.roles or not (job.demand.gpus and takes_whole_gpus(config)):
        return job
    if (budget := auto_budget(config, job.demand.gpus, nodes)) is None or needs_whole_gpus(config):
        return job
    demand = replace(job.demand, gpu_memory=budget, min_card=0)
    return job if why_no_room(demand, nodes) else replace(job, demand=demand)
