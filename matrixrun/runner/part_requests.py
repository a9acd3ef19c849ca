"""Makes the request for each part of an attempt."""

from collections.abc import Iterator, Sequence

from matrixrun.cell.compile_ids import compile_ids
from matrixrun.cell.driver import driver_traits
from matrixrun.cell.roles import cell_roles, is_companion, leading_role
from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.settings import Settings
from matrixrun.node.launch import can_start_warm
from matrixrun.node.messages import TaskRequest
from matrixrun.node.part_messages import PartSpec
from matrixrun.runner.parts import RunningPart, RunningParts
from matrixrun.runner.retries import next_start
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import Placement, name_parts


def request_parts(
    cell: Cell,
    config: CellConfig,  # With the workarounds that apply on these nodes.
    demand: Demand,
    placement: Placement,
    *,
    number: int,
    earlier: Sequence[Attempt],  # The attempts of this round.
    settings: Settings,
    task_ids: Iterator[int],
    now: float,
) -> RunningParts:
    roles = cell_roles(config)
    leading = leading_role(roles)
    by_name = {role.name: (role, own.gpu_memory) for role, own in zip(roles, demand.roles, strict=True)}
    places = name_parts(demand, placement.places)
    spans_nodes = any(place.node != placement.node for place in places)
    start = next_start(earlier, leading.config)
    parts = []
    for index, place in enumerate(places):
        role, budget = by_name[place.role]
        own = _with_gpu_budget(role.config, budget)
        # A cell that was stored before `compile_cache` became a key of a cell has the run's setting.
        compile_cache = own.compile_cache if "compile_cache" in own.raw else settings.compile_cache
        suffix = f".{place.role}-{place.rank}" if len(places) > 1 else ""
        request = TaskRequest(
            id=next(task_ids),
            task="attempt",
            config=own.raw,
            path_prefix=f"{cell.folder}/attempt-{number}{suffix}",
            cell=cell.key,
            number=number,
            gpus=place.gpus,
            gpu_budget=budget,
            warm=can_start_warm(own.raw) and not start.cold,
            compile_cache="rebuild" if start.empty_cache else compile_cache,
            compile_ids=compile_ids(cell.suite, own),
            part=PartSpec(
                index=index,
                count=len(places),
                role=place.role,
                rank=place.rank,
                nodes=own.parallel.nodes,
                companion=is_companion(role, place.rank, leading),
                spans_nodes=spans_nodes,
            ),
        )
        parts.append(RunningPart(place, request))
    return RunningParts(parts, next(part for part in parts if part.place.role == leading.name), now)


def _with_gpu_budget(config: CellConfig, budget: int | None) -> CellConfig:
    """Set the budget that was reserved, which `auto` or a retry may have changed. Engines keep to it."""
    configured = config.resources.gpu_memory
    if configured != budget and (driver_traits(config.driver).needs_model or configured == "auto"):
        return config.with_value("resources.gpu_memory", budget)
    return config
