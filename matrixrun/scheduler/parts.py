"""Finds nodes and GPUs for all parts of a job at once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from matrixrun.core.machine import Node
from matrixrun.core.plural import plural
from matrixrun.core.settings import ClusterSettings
from matrixrun.core.units import format_size
from matrixrun.scheduler.allocations import FreeResources, NodeAllocations
from matrixrun.scheduler.demand import Demand, fits_node, why_no_room
from matrixrun.scheduler.job import Job, QueuedJob

# For a reserved node, the node as it will be at the deadline. A part that outlasts that must fit both.
Limits = Mapping[NodeAllocations, NodeAllocations]


class Allocation(NamedTuple):
    """The node and the GPUs of one part."""

    part: QueuedJob
    node: NodeAllocations
    gpus: list[int]


def place_parts(
    parts: Sequence[QueuedJob], nodes: Iterable[NodeAllocations], limits: Limits
) -> list[Allocation] | None:
    """Return an allocation for each part, in their order, or None if they do not all fit. Nothing is taken.

    The parts of one role go on different nodes. Different roles go on one node if it has room for them all,
    because such a cell needs no network.
    """
    roles = [list(role) for _, role in groupby(parts, key=lambda part: part.job.demand.role)]
    roles.sort(key=lambda role: _size(role[0]), reverse=True)
    # The fullest nodes come first, which keeps the empty ones for the jobs that need them.
    ordered = sorted(nodes, key=_free_size)
    single_nodes = [[node] for node in ordered] if len(roles) == len(parts) else []
    for candidates in (*single_nodes, ordered):
        if placed := _place_roles(roles, candidates, limits):
            return [placed[part] for part in parts]
    return None


def place_on_idle(demand: Demand, nodes: Sequence[Node], cluster: ClusterSettings) -> list[Allocation] | None:
    """Like `place_parts`, on nodes that run nothing and have all that a prefetch brings."""
    idle = [NodeAllocations(node, cluster) for node in nodes]
    for node, allocations in zip(nodes, idle, strict=True):
        allocations.tags.update(role.role for role in demand.roles if fits_node(node, role))
    tagged = Demand.of_roles([replace(role, needs=frozenset({role.role})) for role in demand.roles])
    return place_parts(QueuedJob(Job("", tagged, 0)).parts, idle, {})


def why_unplaceable(demand: Demand, nodes: Sequence[Node], cluster: ClusterSettings) -> str | None:
    """Return why even idle nodes cannot hold all parts of this demand at once, or None if they can."""
    if (reason := why_no_room(demand, nodes)) or not demand.other_roles:
        return reason
    if place_on_idle(demand, nodes, cluster):
        return None
    parts = demand.parts
    cores, memory = round(sum(part.cpus for part in parts), 2), sum(part.memory for part in parts)
    gpus = plural(demand.total_gpus, "GPU")
    total = f"{gpus}, {plural(cores, 'core')} and {format_size(memory)} of host memory"
    return f"its roles fit one by one, but not at once: together they need {total}"


def _place_roles(
    roles: list[list[QueuedJob]], nodes: list[NodeAllocations], limits: Limits
) -> dict[QueuedJob, Allocation] | None:
    """Place the roles in turn. Each is allocated for a moment, so that the next sees what is left."""
    placed: dict[QueuedJob, Allocation] = {}
    try:
        for role in roles:
            tags = role[0].job.demand.tags
            fitting = [node for node in nodes if tags <= node.tags and _free(node, limits).fits(role[0])]
            if len(fitting) < len(role):
                return None
            used = {allocation.node for allocation in placed.values()}
            chosen = sorted(fitting, key=lambda node: node not in used)[: len(role)]
            for part, node in zip(role, sorted(chosen, key=lambda node: node.name), strict=True):
                placed[part] = Allocation(part, node, node.choose(part, _free(node, limits)))
                for allocations in filter(None, (node, limits.get(node))):
                    allocations.allocate(part, placed[part].gpus)
        return placed
    finally:
        for part, node, _ in placed.values():
            for allocations in filter(None, (node, limits.get(node))):
                allocations.release(part)


def _free(node: NodeAllocations, limits: Limits) -> FreeResources:
    return node.free.intersection(limits[node].free) if node in limits else node.free


def _size(part: QueuedJob) -> tuple[bool, int, int, int, int]:
    return (not part.shares and part.gpus > 0, part.gpus, part.gpu_bytes, part.memory, part.cores)


def _free_size(node: NodeAllocations) -> tuple[int, int, int, str]:
    return (sum(node.free.whole), node.free.cores, node.free.memory, node.name)
