"""Explains why a cell can never run on a cluster, so that planning skips it."""

from collections.abc import Sequence
from dataclasses import replace

from matrixrun.cell.driver import driver_traits, loads_model
from matrixrun.cell.roles import cell_roles
from matrixrun.cell.sizing import memory
from matrixrun.core.accelerators import accelerator
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.core.plural import plural
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand, why_no_room
from matrixrun.scheduler.parts import why_unplaceable


def why_unfit(
    config: CellConfig, demand: Demand, nodes: Sequence[Node], cluster: ClusterSettings
) -> str | None:
    """Return why the cell can never run on these nodes, with the numbers, or None if it can."""
    for role, role_demand in zip(cell_roles(config), demand.roles, strict=True):
        if reason := _why_role_unfit(role.config, role_demand, nodes):
            return f"role {role.name}: {reason}" if demand.other_roles else reason
    return why_unplaceable(demand, nodes, cluster) if demand.other_roles else None


def _why_role_unfit(config: CellConfig, demand: Demand, nodes: Sequence[Node]) -> str | None:
    if demand.nodes > 1 and (reason := _why_uneven(config)):
        return reason
    vendor = accelerator(config.device)
    if vendor.counts and demand.gpus and demand.gpus not in vendor.counts:
        counts = ", ".join(map(str, vendor.counts))
        return f"needs {plural(demand.gpus, vendor.name)} of one node, and only {counts} can be used together"
    if not loads_model(config):
        return why_no_room(demand, nodes)
    reason = _why_indivisible(config) or driver_traits(config.driver).why_refused(config)
    reason = reason or why_no_room(demand, nodes)
    if reason is None and demand.gpu_memory is not None:
        # The budget may fit the card while the weights do not, so the weights are checked separately.
        weights = memory.min_gpu_memory(config, demand.total_gpus)
        return why_no_room(replace(demand, gpu_memory=None, min_card=weights), nodes)
    return reason


def _why_uneven(config: CellConfig) -> str | None:
    node_count, gpus = config.parallel.nodes, config.resources.gpus
    if gpus and gpus % node_count:
        return f"resources.gpus={gpus} is the total, which cannot be split evenly over {node_count} nodes"
    if loads_model(config) and (ranks := memory.ranks_per_replica(config)) % node_count:
        return f"its {plural(ranks, 'rank')} cannot be split evenly over {node_count} nodes"
    return None


def _why_indivisible(config: CellConfig) -> str | None:
    model, tp, pp = config.model, config.parallel.tp, config.parallel.pp
    heads, kv_heads, layers = model.heads, model.kv_heads, model.layers
    if driver_traits(config.driver).single_device and config.parallel.world_size * config.parallel.dp > 1:
        return f"the driver {config.driver} runs a model on one device, so it has no tp, pp or dp"
    if heads and heads % tp:
        return f"the model's {heads} attention heads are not divisible by tp={tp}"
    # vLLM splits KV heads between the ranks, or copies them when there are fewer than ranks.
    if kv_heads and kv_heads % tp and tp % kv_heads:
        return f"the model's {kv_heads} KV heads are not divisible by tp={tp}, nor is tp by them"
    if layers and pp > layers:
        return f"pp={pp} is more than the model's {plural(layers, 'layer')}"
    return None
